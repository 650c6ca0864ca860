// From a pooled row to cache bytes, for host and device.
#pragma once

#include "compress/params.h"
#include "formats/cache.h"
#include "formats/row.h"

namespace csakit {

/// Finishes one event. The constructor asks for all that does not depend on the pooled row.
/// Every lane of the row calls. Lanes past the row's last repeat the work of earlier ones and store nothing.
template <int Width, int N>
class EntryWriter {
 public:
  using Entry = Row<Width, N>;

  CSAKIT_HD EntryWriter(const CompressParams& params, const BranchParams& branch, const Window& window, int lane = 0)
      : params_(params), branch_(branch), lane_(lane) {
    if (!branch.stores) return;
    weight_ = PackedFloats<N>::load(branch.norm_weight, branch.norm_dtype, lane % Entry::kLanes * N);
    angles_ = Entry::load_angles(params.rope.at(window.seq_len - params.plan.ratio), lane);
    location_ = params.locations[window.last_row];
  }

  CSAKIT_HD void store_nothing() { lane_ += Entry::kLanes; }

  CSAKIT_HD void write(int event, Entry entry) const {
    const bool owner = lane_ < Entry::kLanes;
    if (branch_.pooled && owner) store_floats<N>(branch_.pooled.row(event), branch_.pooled.dtype, entry.first, entry.v);
    if (!branch_.stores) return;
    const DType between = params_.rounding == Rounding::kReference ? DType::kBf16 : DType::kF32;
    Entry weight;
    weight_.unpack(weight.v);
    entry.round_to(between);
    entry.normalize(weight, params_.eps);
    entry.round_to(between);
    entry.rotate(angles_);
    entry.round_to(Width == kEntryWidth ? DType::kBf16 : between);
    if constexpr (Width == kIndexWidth) {
      if (branch_.hadamard) entry.hadamard();
      entry.round_to(between);
    }
    store_entry(branch_.cache, owner ? location_ : -1, entry);
  }

 private:
  const CompressParams& params_;
  const BranchParams& branch_;
  int lane_;
  int64_t location_ = -1;
  PackedFloats<N> weight_;
  typename Entry::Angles angles_;
};

}  // namespace csakit
