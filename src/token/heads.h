// RoPE and the norm of attention heads, for host and device.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/views.h"
#include "formats/angles.h"
#include "formats/cache.h"
#include "formats/row.h"

namespace csakit {

struct RopeParams {
  Rows q, k;  ///< From the first rotary channel on.
  Ints positions;
  RopeTable rope;
  int64_t tokens = 0;
  int q_heads = 0, k_heads = 0;
  float sine_sign = 1;
  bool aligned = false;  ///< Whether every row starts at a multiple of 16 bytes.

  /// Heads are numbered through `q` and then `k`.
  template <int N, class Wait = NoWait>
  CSAKIT_HD void rotate(int64_t token, int head, int lane = 0, const Wait& wait = {}) const {
    using Part = Row<kRopeWidth, N>;
    const TokenAngles<Part> token_angles(rope, positions, token, lane);
    uint8_t* row = head < q_heads ? q.row(token, head) : k.row(token, head - q_heads);
    wait(row);
    Part part;
    part.first = lane * N;
    if (aligned) {
      const auto packed = EarlyFloats<N>::load(row, q.dtype, part.first);
      const auto angles = token_angles.load();
      packed.unpack(part.v);
      turn_pairs<N>(part.v, angles.v, sine_sign);
      return store_floats<N>(row, q.dtype, part.first, part.v);
    }
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) load_floats<1>(row, q.dtype, part.first + i, part.v + i);
    turn_pairs<N>(part.v, token_angles.load().v, sine_sign);
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) store_floats<1>(row, q.dtype, part.first + i, part.v + i);
  }
};

struct NormRopeParams {
  Rows input, output, weight;
  Ints positions;
  RopeTable rope;
  int64_t tokens = 0;
  int heads = 0, width = 0;
  float eps = 0;
  bool normalizes = false, weighted = false;

  /// A head is cut into spans from its end, so that the rotary channels always fall to the same lanes. The last two
  /// spans stay in registers, and any others are read twice. Every lane of a span calls.
  template <int Span, int N, class Wait = NoWait>
  CSAKIT_HD void process(int64_t token, int head, int lane = 0, const Wait& wait = {}) const {
    using Part = Row<Span, N>;
    const TokenAngles<Part> token_angles(rope, positions, token, lane);
    const uint8_t* source = input.row(token, head);
    uint8_t* target = output.row(token, head);
    const int last = width - Span + lane * N;
    wait(address(source, input.dtype, last), address(source, input.dtype, last - Span), target);
    const Piece<N> held[2] = {load<N>(source, last), load<N>(source, last - Span)};
#ifdef __CUDA_ARCH__
    // Among many keys, each guess comes from L2, and ptxas would wait for it before it asked for the key.
    if (Span / N == 32 && weighted && heads == 1) __syncwarp();
#endif
    const auto angles = token_angles.load();

    float factor = 1;
    if (normalizes) {
      Part squares;
      CSAKIT_UNROLL
      for (float& square : squares.v) square = -0.0F;  // Adding to this zero takes no instruction.
      add_squares(held[0], squares);
      add_squares(held[1], squares);
      for (int first = last - 2 * Span; first >= 0; first -= Span) add_squares(load<N>(source, first), squares);
      factor = squares.template norm_factor<false>(width, eps);
    }
    for (int first = last - 2 * Span; first >= 0; first -= Span) {
      store(target, first, scaled<Part>(load<N>(source, first), factor));
    }
    store(target, held[1].first, scaled<Part>(held[1], factor));
    Part tail = scaled<Part>(held[0], factor);
    tail.first = lane * N;
    tail.round_to(input.dtype);
    tail.rotate(angles);
    store(target, last, tail);
  }

 private:
  /// One lane's channels from `first`. If that is negative the lane has none, and what it loads is not used.
  template <int N>
  struct Piece {
    EarlyFloats<N> values, weights;
    int first;
  };

  CSAKIT_HD static const uint8_t* address(const uint8_t* row, DType type, int first) {
    return row + static_cast<uint32_t>(greater(first, 0) * size_of(type));
  }

  template <int N>
  CSAKIT_HD Piece<N> load(const uint8_t* source, int first) const {
    Piece<N> piece{};
    piece.first = first;
    piece.values = EarlyFloats<N>::load(address(source, input.dtype, first), input.dtype, 0);
    if (weighted) piece.weights = EarlyFloats<N>::load(address(weight.data, weight.dtype, first), weight.dtype, 0);
    return piece;
  }

  template <int Span, int N>
  CSAKIT_HD static void add_squares(const Piece<N>& piece, Row<Span, N>& squares) {
    if (piece.first < 0) return;
    float values[N];
    piece.values.unpack(values);
    CSAKIT_UNROLL
    for (int i = 0; i < N; ++i) squares.v[i] += values[i] * values[i];
  }

  template <class Part, int N>
  CSAKIT_HD Part scaled(const Piece<N>& piece, float factor) const {
    Part part;
    piece.values.unpack(part.v);
    CSAKIT_UNROLL
    for (float& value : part.v) value *= factor;
    if (weighted) {
      float weights[N];
      piece.weights.unpack(weights);
      CSAKIT_UNROLL
      for (int i = 0; i < N; ++i) part.v[i] *= weights[i];
    }
    return part;
  }

  template <int Span, int N>
  CSAKIT_HD void store(uint8_t* target, int first, Row<Span, N> part) const {
    if (first < 0) return;
    if (output.dtype == DType::kBf16) return bf16_codes<N>(part.v).store_aligned(target + int64_t{2} * first);
    if (output.dtype != DType::kE4m3) return store_floats<N>(target, output.dtype, first, part.v);
    part.round_to(input.dtype);
    e4m3_codes_or_nan<N>(part.v, 1.0F).store_aligned(target + first);
  }
};

template <Backend B>
void launch(const RopeParams& params, const Context& context);
template <Backend B>
void launch(const NormRopeParams& params, const Context& context);

}  // namespace csakit
