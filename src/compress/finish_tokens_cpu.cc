// Maths:   the norm and RoPE of the rows whose token closes a group.
// Traffic: each such row is read and written once.
// Threads: one to a row.
#include "compress/finish_tokens.h"
#include "cpu/threads.h"

namespace csakit {

template <>
void launch<kTarget>(const FinishTokenParams& params, const Context& context) {
  constexpr int kTaskRows = 64;
  params.with_width([&]<int Width>() {
    for_each_index(context.threads, params.count, kTaskRows,
                   [&](int64_t i) { params.finish<Width, Width>(static_cast<int>(i)); });
  });
}

}  // namespace csakit
