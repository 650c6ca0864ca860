// Decodes small FP8 caches once, for calls that would decode each of their entries many times.
//
// Maths:   the very values that the other kernels decode, as plain bf16 rows.
// Traffic: 584 B read and 1024 B written an entry. The rows stay in L2.
// Threads: 64 to an entry, with eight channels each.
#pragma once

#include "attend/gpu.cuh"

namespace csakit {
namespace {

constexpr int kExpandLanes = kEntryWidth / 8;
constexpr int kExpandThreads = 256;
constexpr int kExpandedEach = 4;
constexpr int kExpandedByBlock = kExpandThreads / kExpandLanes * kExpandedEach;

__global__ void __launch_bounds__(kExpandThreads) expand_kernel(const __grid_constant__ AttendParams params) {
  const Cache& from = params.coded[blockIdx.y];
  const EntryList& to = params.lists.list[blockIdx.y];
  const uint32_t channel = threadIdx.x % kExpandLanes * 8;
  const uint32_t first = (blockIdx.x * kExpandThreads + threadIdx.x) / kExpandLanes * kExpandedEach;
  constexpr uint32_t kCoded = kRopeGroup * kEntryGroup;
  follow_previous();
  if (first >= to.locations) return;
  Words<4> read[kExpandedEach];
  CSAKIT_UNROLL
  for (int i = 0; i < kExpandedEach; ++i) {
    const uint32_t location = lesser(first + i, to.locations - 1);
    const uint32_t page = location >> from.page_shift;
    const uint8_t* data = from.data(page, from.entry_of(location));
    if (channel < kCoded) {
      const auto codes = Words<2>::load(data + channel);
      read[i] = {codes.at[0], codes.at[1], from.scales(page, from.entry_of(location))[channel / kEntryGroup], 0};
    } else {
      read[i] = Words<4>::load(data + kCoded + 2 * (channel - kCoded));
    }
  }
  CSAKIT_UNROLL
  for (int i = 0; i < kExpandedEach; ++i) {
    if (channel < kCoded) {
      const Words<8> values = decode_entry<false>(read[i], read[i].at[2]);
      memcpy(&read[i], &values, sizeof(read[i]));
    }
    if (first + i < to.locations) read[i].store(to.cache.data(first + i, 0) + 2 * channel);
  }
}

/// Points the lists at room for the rows, if the workspace has it.
void reserve_rows(AttendParams& params, Arena& arena) {
  constexpr EntryLayout kLayout = layout_of(Format::kBf16, kEntryWidth);
  const int64_t bytes = params.lists.cached_entries() * kLayout.data_bytes;
  if (arena.available_or(bytes) < bytes) return;
  auto* rows = arena.take<uint8_t>(bytes);
  for (int i = 0; i < 2; ++i) {
    EntryList& list = params.lists.list[i];
    params.coded[i] = list.cache;
    list.cache = {rows, kLayout.data_bytes, list.locations, 0, kLayout, Format::kBf16};
    if (rows != nullptr) rows += int64_t{list.locations} * kLayout.data_bytes;
  }
  params.format = Format::kBf16;
  params.expands = true;
}

void launch_expansion(const AttendParams& params, const Context& context) {
  const int64_t most = greater(params.lists.list[0].locations, params.lists.list[1].locations);
  launch_kernel(expand_kernel,
                {.blocks = ceil_div<int64_t>(most, kExpandedByBlock), .threads = kExpandThreads, .blocks_y = 2},
                context, params);
}

}  // namespace
}  // namespace csakit
