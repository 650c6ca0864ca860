// Tensor-core products of one warp, and the shared-memory layout that both CUDA paths give their operands.
#pragma once

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "csakit/tensor.h"
#include "cuda/ptx.cuh"

namespace csakit {
namespace {

/// An operand tile has rows of this many bytes, and starts at a multiple of `kTileAlignment`.
constexpr int kTileRowBytes = 128;
constexpr int kTileAlignment = 1024;

/// The offset of a row's 16-byte piece. Eight rows hold the same piece in different banks: Hopper's 128-byte swizzle.
CSAKIT_DEVICE int tile_offset(int row, int piece) { return row * kTileRowBytes + (piece ^ (row % 8)) * 16; }

/// Four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
CSAKIT_DEVICE void load_matrices(const uint8_t* row, uint32_t (&words)[4]) {
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words[0], words[1], words[2], words[3]);
}

/// This lane's word of the transpose of an 8x8 matrix of 16-bit values.
CSAKIT_DEVICE uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// sums[16x8] += a[16x16] * b[16x8], in bf16 or f16.
template <DType Type>
CSAKIT_DEVICE void warp_mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Op = std::conditional_t<Type == DType::kBf16, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                cute::SM80_16x8x16_F32F16F16F32_TN>;
  Op::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b0, b1, sums[0], sums[1], sums[2], sums[3]);
}

}  // namespace
}  // namespace csakit
