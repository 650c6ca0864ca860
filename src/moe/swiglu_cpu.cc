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
constexpr int kPlainSpan = greater(4 * kLanes, 32);

/// 1 + e^-x. As on a GPU, the error grows with the size of x, by less than a unit in the last place for each.
CSAKIT_INLINE Floats one_plus_exponential(Floats x) {
  // Beyond these bounds the exponential is infinite or too small to count. They are compared as integers, unsigned and
  // then signed, because the pipes that compare floats are busy with the series.
  using Signed = int32_t __attribute__((vector_size(kVectorBytes)));
  const RawBits above = lesser(raw(as_bits(x)), raw(as_bits(-88.8F)));
  x = Floats(bits_as<RawFloats>(lesser(bits_as<Signed>(above), bits_as<Signed>(raw(Floats(80.0F))))));
  const Floats shifted = multiply_add(x, -kLog2E, kExponentRounder);
  const Floats rest = multiply_add(x, -kLog2E, kExponentRounder - shifted);
  // 2^rest, with the least relative error from -0.5 to 0.5, which is 1e-7.
  Floats series = multiply_add(rest, 1.326472731e-3F, 9.671512991e-3F);
  series = multiply_add(series, rest, 5.550733581e-2F);
  series = multiply_add(series, rest, 2.402224243e-1F);
  series = multiply_add(series, rest, 6.931470037e-1F);
  return multiply_add(multiply_add(series, rest, 1.0F), as_floats(as_bits(shifted) << 23), 1.0F);
}

struct CpuMath {
  template <int N>
  CSAKIT_INLINE static void silu(float (&values)[N]) {
    constexpr int kBytes = 4 * lesser(N, kLanes);
    CSAKIT_UNROLLED
    for (int i = 0; i < N; i += kLanes) {
      const Floats x = as_floats(load_bits(values + i, kBytes));
      const RawFloats result = raw(x) / raw(one_plus_exponential(x));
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

/// A group's steps form one long chain, so each is taken for many groups before the next.
template <int Group>
CSAKIT_INLINE void write_coded_row(const SwigluParams& params, int expert, int64_t row) {
  constexpr int kGroups = 1024 / Group;
  for (int first = 0; first < params.width; first += kGroups * Group) {
    const int count = lesser(kGroups, (params.width - first) / Group);
    struct alignas(kLineBytes) {
      Row<Group, Group> values;
      GroupScale scale;
    } groups[kGroups];
    CSAKIT_ROLLED
    for (int i = 0; i < count; ++i) {
      fetch_next(params, expert, row, first + i * Group, Group);
      const auto values = params.to_code<Group, Group, CpuMath>(params.sources<Group>(expert, row, first + i * Group));
      vectors::copy<sizeof(values.v)>(groups[i].values.v, values.v);
    }
    CSAKIT_ROLLED
    for (int i = 0; i < count; ++i) groups[i].scale = params.scale_of<CpuMath>(groups[i].values);
    CSAKIT_ROLLED
    for (int i = 0; i < count; ++i) {
      params.store_coded(params.targets<Group>(expert, row, first + i * Group), groups[i].values, groups[i].scale);
    }
  }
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
      write_coded_row<Group>(params, expert, row);
    });
  });
}

}  // namespace csakit
