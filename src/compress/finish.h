// A checked `FinishEntries` call, for host and device.
#pragma once

#include "compress/entry.h"

namespace csakit {

struct FinishParams {
  /// The only branch's `rows` are the pooled ones. The plan has no writes.
  CompressParams call;

  /// Empty unless record i closes a group. Only the length and the row are filled in.
  CSAKIT_HD Window closing(int i) const {
    const EventRecord record = *call.plan.events.row<EventRecord>(i);
    const int row = call.plan.decode ? i : record.row();
    const bool closes = record.seq_len > 0 && (record.seq_len & (call.plan.ratio - 1)) == 0 && row < call.plan.tokens;
    return {closes ? record.seq_len : 0, closes ? row : 0, 0, 0, closes ? 1 : 0, {-1, -1}};
  }

  /// Every lane of the row calls. Nothing branches on the record, so a GPU asks for it and for the row together.
  template <int Width, int N>
  CSAKIT_HD void finish(int i, int lane = 0) const {
    using Entry = Row<Width, N>;
    const BranchParams& branch = call.branches[0];
    const auto packed = PackedFloats<N>::load(branch.rows.row(i), branch.rows.dtype, lane % Entry::kLanes * N);
    const Window window = closing(i);
    EntryWriter<Width, N> writer(call, branch, window, lane);
    if (!window) writer.store_nothing();
#ifdef __CUDA_ARCH__
    __syncwarp();  // Or ptxas would move the writer's loads behind the norm.
#endif
    Entry entry;
    entry.first = lane % Entry::kLanes * N;
    packed.unpack(entry.v);
    writer.write(i, entry);
  }
};

template <Backend B>
void launch(const FinishParams& params, const Context& context);

}  // namespace csakit
