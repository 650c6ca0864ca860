// Describes bf16 matrices to Hopper's copy engine.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstdint>

#include "core/views.h"
#include "cuda/mma.cuh"

namespace csakit {
namespace {

/// Describes a bf16 array whose copies are operand tiles. The dense dimension comes first, and has no stride.
template <size_t Dims>
CUtensorMap swizzled_map(void* data, const std::array<cuuint64_t, Dims>& sizes,
                         const std::array<cuuint64_t, Dims - 1>& strides, const std::array<cuuint32_t, Dims>& box) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  std::array<cuuint32_t, Dims> steps;
  steps.fill(1);
  CUtensorMap map;
  const auto fill = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, Dims, data, sizes.data(), strides.data(), box.data(),
                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  };
  if (fill()) return map;
  // The driver wants a context, which a thread that has not used CUDA lacks.
  cudaPointerAttributes memory;
  check_cuda(cudaPointerGetAttributes(&memory, data));
  Context owner;
  owner.device.cuda = memory.device;
  const DeviceScope scope(owner);
  check_cuda(cudaSetDevice(memory.device));
  if (!fill()) throw ValueError("csakit: the GPU's copy engine cannot read a matrix with these strides");
  return map;
}

/// Sees a matrix as `groups` groups of `rows` rows. A copy takes `tile_rows` rows of every group and leaves them as an
/// operand tile. What lies outside the matrix reads as zero.
inline CUtensorMap tile_map(const Rows& matrix, int columns, int rows, int groups, int tile_rows) {
  return swizzled_map<3>(matrix.data, {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(groups)},
                         {cuuint64_t(matrix.stride), cuuint64_t(matrix.stride) * (groups > 1 ? rows : 1)},
                         {cuuint32_t(kTileRowBytes / 2), cuuint32_t(tile_rows), cuuint32_t(groups)});
}

}  // namespace
}  // namespace csakit
