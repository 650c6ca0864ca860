// What attention's GPU kernels share. In both, four lanes take 16 channels each of an entry's group of 64.
#pragma once

#include "attend/params.h"
#include "cuda/mma.cuh"

namespace csakit {

/// The kernel of attend_sm80.cu or attend_sm90.cu, for blocks of 64 heads.
template <Backend B>
void launch_wide_attention(const AttendParams& params, const Lists& plain, const Context& context);

namespace {

constexpr int kWideHeads = 64;
constexpr int kNarrowHeads = 16;
constexpr int kWideTile = 64;
constexpr int kNarrowTile = 32;
constexpr int kGroups = kEntryWidth / kEntryGroup;
constexpr int kRopeGroup = kGroups - 1;

/// Some heads of one share.
struct Task : ListShare {
  int share, first_head;

  template <int Heads>
  CSAKIT_HD static uint32_t count(const AttendParams& params) {
    return params.partials.count * ceil_div<uint32_t>(params.heads, Heads);
  }
  /// Neighbours read the same entries.
  template <int Heads>
  CSAKIT_DEVICE static Task number(uint32_t i, const AttendParams& params) {
    const uint32_t groups = ceil_div<uint32_t>(params.heads, Heads);
    const auto share = static_cast<int>(Heads == kWideHeads ? i >> (groups - 1) : i / groups);
    const int first_head = (static_cast<int>(i) - share * static_cast<int>(groups)) * Heads;
    if (params.partials.shares != nullptr) return {params.partials.shares[share], share, first_head};
    const int splits = params.partials.splits;
    const int token = splits == 1 ? share : static_cast<int>(static_cast<uint32_t>(share) / splits);
    return {{token, share - token * splits, splits}, share, first_head};
  }
  CSAKIT_DEVICE uint32_t tiles(uint32_t slots, uint32_t tile_slots) const {
    return (ceil_div(slots, tile_slots) + splits - 1 - split) / splits;
  }
};

CSAKIT_DEVICE int quad() { return static_cast<int>(threadIdx.x % 32 / 4); }
CSAKIT_DEVICE int quarter() { return static_cast<int>(threadIdx.x % 4); }

/// Keeps the compiler from forming addresses ahead of a loop, where they would take registers.
CSAKIT_DEVICE uint32_t fresh_thread_index() {
  uint32_t index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

/// Into L2.
CSAKIT_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Whether the call's kernel is that of attend_sm90.cu.
CSAKIT_HD bool on_wgmma(const AttendParams& params) { return kHopper && params.block_heads == kWideHeads; }

/// A split's sums lie in pieces of four, in the order that lets a kernel store whole sectors. This is the channel of
/// the first or second pair of a piece.
CSAKIT_DEVICE int channel_of_partial(const AttendParams& params, int piece, int pair) {
  if (params.block_heads == kWideHeads) return piece / 4 * 16 + pair * 8 + piece % 4 * 2;
  return piece / 16 * kEntryGroup + piece % 4 * 16 + piece / 4 % 4 * 4 + pair * 2;
}

/// Stores a lane's sums of a wide kernel's product, for `head` and `head + 8` and the channels from those of `group`.
template <int Count>
CSAKIT_DEVICE void store_wide_partials(const AttendParams& params, const Task& task, int head, int group,
                                       const float (&sums)[Count]) {
  CSAKIT_UNROLL
  for (int side = 0; side < 2; ++side) {
    if (head + 8 * side >= params.heads) continue;
    float* row = params.partials.sums + params.partial(task.share, head + 8 * side) * kEntryWidth;
    CSAKIT_UNROLL
    for (int i = 0; i < Count / 8; ++i) {
      const float* four = sums + 8 * i + 2 * side;
      reinterpret_cast<float4*>(row + group * kEntryGroup)[4 * i + quarter()] = {four[0], four[1], four[4], four[5]};
    }
  }
}

/// Up to this exponent, a scale times 2^120 fits a bf16.
constexpr uint32_t kLargestUsualExponent = 134;

/// 16 E4M3 codes times 2^(exponent - 127), as bf16. A code's bits, moved into a bf16, are worth 2^-120 of its value.
template <bool Usual>
CSAKIT_DEVICE Words<8> decode_entry(const Words<4>& codes, uint32_t exponent) {
  const auto times_power = [](uint32_t pair, uint32_t field) {
    // Adding -0 changes nothing, and Ampere has no plain product.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(field * 0x00800080U), "r"(0x80008000U));
    return pair;
  };
  Words<8> values;
  CSAKIT_UNROLL
  for (int i = 0; i < 8; ++i) {
    uint32_t extended;  // Two codes, each followed by a byte of its sign.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes.at[i / 2]), "r"(i % 2 == 0 ? 0x9180 : 0xB3A2));
    const uint32_t tiny = extended * 16 & 0x87F087F0U;
    values.at[i] = Usual ? times_power(tiny, exponent + 120) : times_power(times_power(tiny, 247), exponent);
  }
  return values;
}

/// Combines the values of `Lanes` neighbouring lanes, for all of them.
template <int Lanes>
CSAKIT_DEVICE float sum_of_lanes(float value) {
  CSAKIT_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) value += partner_value(value, distance);
  return value;
}

template <int Lanes>
CSAKIT_DEVICE float max_of_lanes(float value) {
  CSAKIT_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) value = fmaxf(value, partner_value(value, distance));
  return value;
}

/// Leaves a head's finished softmax, if there is such a head, for the merge or as the caller's statistics.
CSAKIT_DEVICE void store_softmax(const AttendParams& params, const Task& task, int head, const Softmax& softmax) {
  if (head >= params.heads) return;
  if (task.splits == 1) return params.store_statistics(task.token, head, softmax);
  params.partials.softmaxes[params.partial(task.share, head)] = softmax;
}

}  // namespace
}  // namespace csakit
