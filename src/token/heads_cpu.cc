// Maths:   `RopeParams::rotate` and `NormRopeParams::process`, 64 channels at a time.
// Traffic: each channel that changes is read and written once; bound by memory.
// Threads: a task is some whole tokens.
#include "cpu/simd.h"
#include "cpu/usual.h"
#include "token/heads.h"

namespace csakit {
namespace {

constexpr int64_t kTaskChannels = 1 << 15;

template <bool Weighted>
void normalize(const NormRopeParams& given, int threads) {
  const auto options = [](auto& params, const auto& fix) {
    fix(params.input.dtype, DType::kBf16);
    fix(params.output.dtype, DType::kBf16);
    fix(params.weighted, Weighted);
    if (Weighted) fix(params.weight.dtype, DType::kBf16);
  };
  const int64_t grain = ceil_div(kTaskChannels, int64_t{given.heads} * given.width);
  for_each_usual(given, options, threads, given.tokens, grain, [](const NormRopeParams& params, int64_t token) {
    for (int head = 0; head < params.heads; ++head) {
      prefetch_ahead(params.input.row(token, head), params.width * size_of(params.input.dtype));
      prefetch_ahead(params.output.row(token, head), params.width * size_of(params.output.dtype));
      params.process<kRopeWidth, kRopeWidth>(token, head);
    }
  });
}

}  // namespace

template <>
void launch<kTarget>(const RopeParams& given, const Context& context) {
  constexpr int kAheadHeads = 16;
  const auto options = [](auto& params, const auto& fix) {
    fix(params.q.dtype, DType::kBf16);
    fix(params.aligned, true);
  };
  const int heads = given.q_heads + given.k_heads;
  const int64_t grain = ceil_div(kTaskChannels, int64_t{heads} * kRopeWidth);
  for_each_usual(given, options, context.threads, given.tokens, grain, [&](const RopeParams& params, int64_t token) {
    for (int head = 0; head < heads; ++head) {
      prefetch_ahead(params.q.row(token, head), kRopeWidth * size_of(params.q.dtype),
                     kAheadHeads * params.q.inner_stride);
      params.rotate<kRopeWidth>(token, head);
    }
  });
}

template <>
void launch<kTarget>(const NormRopeParams& params, const Context& context) {
  params.weighted ? normalize<true>(params, context.threads) : normalize<false>(params, context.threads);
}

}  // namespace csakit
