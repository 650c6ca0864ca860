// The CPU's projection of hidden states, which comes before pooling.
#pragma once

#include "compress/params.h"

namespace csakit::inline CSAKIT_TARGET {

/// The weights and the sums of the channels from one on. Channels are numbered through the rows of both branches.
struct Channels {
  Rows weights, sums;

  Channels(const CompressParams& params, int channel) {
    const bool second = channel >= params.branches[0].columns();
    const BranchParams& branch = params.branches[second ? 1 : 0];
    const int column = second ? channel - params.branches[0].columns() : channel;
    const int outputs = branch.columns() / 2;
    weights = column < outputs ? branch.wkv : branch.wgate;
    weights.data = weights.row(column < outputs ? column : column - outputs);
    sums = branch.rows;
    sums.data += column * sizeof(float);
  }

  static int count(const CompressParams& params) {
    int channels = 0;
    for (int b = 0; b < params.branch_count; ++b) channels += params.branches[b].columns();
    return channels;
  }
};

/// Fills every branch's `rows`, which `reserve_scratch` has set aside.
void project(const CompressParams& params, const Context& context);

}  // namespace csakit::inline CSAKIT_TARGET
