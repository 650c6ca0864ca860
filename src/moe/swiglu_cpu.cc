// Maths:   `SwigluParams`, with one exponential and one division per output.
// Traffic: 4 bytes read and 1 or 2 written per output; bound by the arithmetic.
// Threads: a task is some of the rows in use, which are numbered through all the experts.
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "cpu/usual.h"
#include "moe/swiglu.h"

namespace csakit {
namespace {

constexpr int kTaskOutputs = 1 << 14;
constexpr int kPlainSpan = 4 * kLanes;

struct CpuMath {
  template <int N>
  CSAKIT_INLINE static void silu(float (&values)[N]) {
    CSAKIT_UNROLLED
    for (int i = 0; i < N; i += kLanes) {
      constexpr int kBytes = 4 * lesser(N, kLanes);
      const Floats x = as_floats(load_bits(values + i, kBytes));
      const Floats power = exponential(as_floats(as_bits(x) | 0x80000000U));
      const RawFloats result = (raw(x) < 0 ? raw(x * power) : raw(x)) / raw(power + 1.0F);
      memcpy(values + i, &result, kBytes);
    }
  }
  CSAKIT_INLINE static float reciprocal(float value) { return 1 / value; }
};

constexpr auto kOptions = [](auto& params, const auto& fix) {
  fix(params.input.dtype, DType::kBf16);
  fix(params.interleaved, false);
  fix(params.rounds, false);
  fix(params.limited, true);
};

/// The input of `count` outputs in the next row.
CSAKIT_INLINE void fetch_next(const SwigluParams& params, int expert, int64_t row, int column, int count) {
  const int bytes = 2 * size_of(params.input.dtype);
  prefetch_ahead(params.input.row(expert, row) + int64_t{column} * bytes, count * bytes, params.input.inner_stride);
}

/// Calls `body(params, expert, row)` for the rows in use.
void for_each_row(const SwigluParams& params, int threads, const auto& body) {
  int64_t total = 0;
  for (int expert = 0; expert < params.experts; ++expert) total += params.rows_of(expert);
  const int64_t grain = ceil_div(kTaskOutputs, params.width);
  Tickets tickets;
  on_threads(threads, total, grain, [&](int /*thread*/) {
    int expert = 0;
    int64_t start = 0;
    for (int64_t first = tickets.take() * grain; first < total; first = tickets.take() * grain) {
      for (int64_t row = first; row < lesser(first + grain, total); ++row) {
        while (row >= start + params.rows_of(expert)) start += params.rows_of(expert++);
        with_usual(params, kOptions, [&](const SwigluParams& usual) { body(usual, expert, row - start); });
      }
    }
  });
}

}  // namespace

template <>
void launch<kTarget>(const SwigluParams& given, const Context& context) {
  if (given.group_size == 0) {
    return for_each_row(given, context.threads, [](const SwigluParams& params, int expert, int64_t row) {
      int column = 0;
      for (; column + kPlainSpan <= params.width; column += kPlainSpan) {
        fetch_next(params, expert, row, column, kPlainSpan);
        params.write_plain<kPlainSpan, CpuMath>(expert, row, column);
      }
      for (; column < params.width; column += kRun) params.write_plain<kRun, CpuMath>(expert, row, column);
    });
  }
  with_group(given.group_size, [&]<int Group>() {
    for_each_row(given, context.threads, [](const SwigluParams& params, int expert, int64_t row) {
      for (int column = 0; column < params.width; column += Group) {
        fetch_next(params, expert, row, column, Group);
        params.write_coded<Group, Group, CpuMath>(expert, row, column);
      }
    });
  });
}

}  // namespace csakit
