// Hopper's products of four warps, with 64 rows and N columns. A thread's sums lie as in N / 8 calls of `warp_mma`.
#pragma once

#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>
#include <utility>

#include "cuda/mma.cuh"

namespace csakit {
namespace {

/// The 32 bytes of every row of an operand tile that one product reads.
struct TileSlab {
  uint32_t pieces;  ///< The address of the first row's, in units of 16 bytes. The high half is for `across`.

  CSAKIT_DEVICE static TileSlab at(const uint8_t* address) { return {shared_address(address) >> 4 & 0x3FFFU}; }
  /// For a transposed operand: 16 whole rows of each of several tiles, which are `tile_stride` bytes apart.
  CSAKIT_DEVICE static TileSlab across(const uint8_t* address, uint32_t tile_stride) {
    return {at(address).pieces | tile_stride / 16 << 16};
  }
  CSAKIT_DEVICE TileSlab operator+(uint32_t bytes) const { return {pieces + bytes / 16}; }
  CSAKIT_DEVICE uint64_t descriptor() const {
    constexpr uint32_t kSwizzle128 = 1U << 30;
    return uint64_t{kSwizzle128 | kTileAlignment >> 4} << 32 | pieces;
  }
};

template <class Element, int N>
class Wgmma {
 public:
  using Sums = float[N / 2];

  CSAKIT_DEVICE static void begin(Sums& sums) {
    pin(sums);
    cute::warpgroup_arrive();
  }

  /// With the left operand in shared memory.
  CSAKIT_DEVICE static void add(Sums& sums, TileSlab a, TileSlab b, bool keep) {
    using Op = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape>());
    issue<Op>(sums, keep, std::make_index_sequence<N / 2>(), a.descriptor(), b.descriptor());
  }

  /// With the left operand in registers.
  CSAKIT_DEVICE static void add(Sums& sums, const uint32_t (&a)[4], TileSlab b, bool keep) {
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
    issue<Op>(sums, keep, std::make_index_sequence<N / 2>(), a[0], a[1], a[2], a[3], b.descriptor());
  }

  /// The same, where the rows of the right operand's tiles are the dimension that is summed over.
  CSAKIT_DEVICE static void add_transposed(Sums& sums, const uint32_t (&a)[4], TileSlab b, bool keep) {
    using cute::SM90::GMMA::Major;
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape, Major::K, Major::MN>());
    issue<Op>(sums, keep, std::make_index_sequence<N / 2>(), a[0], a[1], a[2], a[3], b.descriptor());
  }

  CSAKIT_DEVICE static void commit() { cute::warpgroup_commit_batch(); }

  /// Waits until at most `Pending` committed batches are in flight.
  template <int Pending>
  CSAKIT_DEVICE static void wait(Sums& sums) {
    cute::warpgroup_wait<Pending>();
    pin(sums);
  }

 private:
  using Shape = cute::Shape<cute::_64, cute::Int<N>, cute::Int<32 / sizeof(Element)>>;

  /// Keeps the compiler from moving uses of the sums across this point.
  CSAKIT_DEVICE static void pin(Sums& sums) {
    CSAKIT_UNROLL
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }

  template <class Op, size_t... I>
  CSAKIT_DEVICE static void issue(Sums& sums, bool keep, std::index_sequence<I...> /*indices*/, auto... operands) {
    using cute::SM90::GMMA::ScaleOut;
    Op::fma(operands..., sums[I]..., keep ? ScaleOut::One : ScaleOut::Zero);
  }
};

/// The reverse of `load_matrices`.
CSAKIT_DEVICE void store_matrices(uint8_t* row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

/// Changes the registers of each thread of a warpgroup, which started with `AtLaunch`.
template <int Count, int AtLaunch>
CSAKIT_DEVICE void set_registers() {
  if constexpr (Count > AtLaunch) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  if constexpr (Count < AtLaunch) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Lets the tensor cores see stores to shared memory. It goes between them and the product, on either side of a
/// barrier.
CSAKIT_DEVICE void publish_tile() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace
}  // namespace csakit
