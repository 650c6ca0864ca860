// Decodes FP8 entries once, for calls that would decode each of them many times: small caches whole, and of large ones
// the marked runs.
//
// Maths:   the very values that the other kernels decode, as plain bf16 rows.
// Traffic: 584 B read and 1024 B written an entry. The rows stay in L2.
// Threads: 64 to an entry, with eight channels each.
#pragma once

#include "attend/marks.cuh"

namespace csakit {
namespace {

constexpr int kExpandLanes = kEntryWidth / 8;
constexpr int kExpandThreads = 256;
constexpr int kExpandedEach = 4;
constexpr int kBlocksOfRun = kRunEntries / (kExpandThreads / kExpandLanes * kExpandedEach);
constexpr EntryLayout kRowLayout = layout_of(Format::kBf16, kEntryWidth);
constexpr int64_t kRunBytes = int64_t{kRunEntries} * kRowLayout.data_bytes;

__global__ void __launch_bounds__(kExpandThreads) expand_kernel(const __grid_constant__ AttendParams params) {
  const Expansion& expansion = params.expansion;
  const uint32_t place = blockIdx.x / kBlocksOfRun;
  follow_previous();
  uint32_t run = place;
  if (expansion.marked != nullptr) {
    const uint32_t marked = *expansion.marked;
    run = expansion.runs[place];
    if (place >= marked || marked > expansion.room) return;
  }
  const bool second = run >= runs_of(params.lists.list[0]);
  if (second) run -= runs_of(params.lists.list[0]);
  const EntryList& list = params.lists.list[second ? 1 : 0];
  const Cache& from = list.cache;
  const uint32_t channel = threadIdx.x % kExpandLanes * 8;
  const uint32_t first = (blockIdx.x % kBlocksOfRun * kExpandThreads + threadIdx.x) / kExpandLanes * kExpandedEach;
  constexpr uint32_t kCoded = kRopeGroup * kEntryGroup;
  Words<4> read[kExpandedEach];
  CSAKIT_UNROLL
  for (int i = 0; i < kExpandedEach; ++i) {
    const uint32_t location = lesser(run * kRunEntries + first + i, list.locations - 1);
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
    read[i].store(expansion.rows + place * kRunBytes + (first + i) * (2 * kEntryWidth) + 2 * channel);
  }
}

/// Takes room for that many runs, if the workspace has it.
void reserve_rows(AttendParams& params, uint32_t room, Arena& arena) {
  const uint32_t runs = runs_of(params.lists.list[0]) + runs_of(params.lists.list[1]);
  const bool whole = runs <= room;
  if (whole) room = runs;
  const int64_t words = whole ? 0 : 1 + mark_words(params.lists) + room + runs;
  const int64_t bytes = room * kRunBytes + words * int64_t{sizeof(uint32_t)};
  if (room == 0 || mark_words(params.lists) > kMostMarkWords || arena.available_or(bytes) < bytes) return;
  Expansion& expansion = params.expansion;
  expansion.room = room;
  expansion.rows = arena.take<uint8_t>(bytes);
  if (expansion.rows != nullptr && !whole) {
    expansion.marked = reinterpret_cast<uint32_t*>(expansion.rows + room * kRunBytes);
    expansion.marks = expansion.marked + 1;
    expansion.runs = expansion.marks + mark_words(params.lists);
    expansion.places = expansion.runs + room;
  }
}

/// The lists as a wide kernel reads them in bf16, be that the caller's format or the expansion's.
Lists plain_lists(const AttendParams& params) {
  const Expansion& expansion = params.expansion;
  Lists plain = params.lists;
  for (int i = 0; i < 2 && expansion.room > 0; ++i) {
    const uint32_t first = i * runs_of(plain.list[0]);
    uint8_t* rows = expansion.rows + (expansion.places == nullptr ? first * kRunBytes : 0);
    plain.list[i].cache = {rows, kRunBytes, expansion.room, kRunShift, kRowLayout, Format::kBf16};
    if (expansion.places != nullptr) plain.list[i].places = expansion.places + first;
  }
  return plain;
}

void launch_expansion(const AttendParams& params, const Context& context) {
  if (params.expansion.marked != nullptr) launch_marking(params, context);
  launch_kernel(expand_kernel, {.blocks = int64_t{params.expansion.room} * kBlocksOfRun, .threads = kExpandThreads},
                context, params);
}

}  // namespace
}  // namespace csakit
