// Maths:   the steps of `BlockRequest`.
// Traffic: the new rows are copied, and a closing window is read once.
// Threads: one to a request, with channels across the lanes.
#include "compress/blocks.h"
#include "compress/pool_cpu.h"
#include "cpu/threads.h"
#include "formats/cache.h"

namespace csakit {
namespace {

template <int Width>
void compress_request(const BlockParams& params, int number) {
  const BlockRequest<Width, Floats, VectorMath> request(params, number);
  float pooled[Width];
  for (int channel = 0; channel < Width; channel += kLanes) request.pool_and_store(channel, pooled);
  if (!request.closes()) return;
  float normalized[Width];
  request.template normalize<Width>(pooled, normalized);
  float rotated[Width];
  for (int channel = 0; channel < Width; ++channel) rotated[channel] = request.rotated(normalized, channel);
  request.template write<Width>(rotated, 0);
}

}  // namespace

template <>
void launch<kTarget>(const BlockParams& params, const Context& context) {
  constexpr int kTaskRequests = 4;
  const auto compress = params.width == kEntryWidth ? compress_request<kEntryWidth> : compress_request<kIndexWidth>;
  for_each_index(context.threads, params.batch, kTaskRequests,
                 [&](int64_t request) { compress(params, static_cast<int>(request)); });
}

}  // namespace csakit
