// Merges the sums of a cluster whose blocks share a task of attend_sm90.cu, without a pass through L2.
//
// Maths:   as in merge.cuh.
// Traffic: a block sends and receives 64 KB in a cluster of two, and up to 96 KB in one of three or four.
// Threads: each warp's sums are finished in one of the blocks, to which the same warp of the others sends its own.
#pragma once

#include "attend/wide.cuh"
#include "cuda/cluster.cuh"

namespace csakit {
namespace {

/// For the leader and the follower, once their products have ended and the leader has left its softmaxes.
template <int Half>
class Exchange {
 public:
  CSAKIT_DEVICE Exchange(Shared& shared, const Task& task, int warp, int lane)
      : shared_(shared),
        task_(task),
        warp_(warp),
        lane_(lane),
        owner_((2 * warp + Half) % task.splits),
        place_((2 * warp + Half) / task.splits) {}

  /// Returns whether this warp now has the whole sums. `factors` then turn them into the output.
  CSAKIT_DEVICE bool run(const AttendParams& params, float (&sums)[kTeam], float (&factors)[2]) const {
    const int head = task_.first_head + 16 * warp_ + lane_ / 4;
    const bool real = task_.first_head + 16 * warp_ < params.heads;
    const bool owns = real && owner_ == task_.split;
    if (owns && lane_ == 0) shared_.received.arrive_with_bytes(place_, (task_.splits - 1) * sizeof(Message));
    __syncwarp();
    cluster_barrier();  // Every block has done with the queries and the entries, where the messages go.
    if (real && !owns) send(sums);
    if (!owns) return false;
    const float sinks[2] = {params.sink_of(lesser(head, params.heads - 1)),
                            params.sink_of(lesser(head + 8, params.heads - 1))};
    Softmax whole[2];
    shared_.received.wait(place_);
    add_messages(sums, whole);
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      factors[side] = AttendParams::output_factor(whole[side], sinks[side]);
      if (Half == 0 && lane_ % 4 == 0 && head + 8 * side < params.heads)
        params.store_statistics(task_.token, head + 8 * side, whole[side]);
    }
    return true;
  }

 private:
  struct Message {
    float4 sums[kTeam / 4][32];
    float4 softmaxes[16];
  };
  static_assert(6 * sizeof(Message) <= sizeof(Shared::queries) + sizeof(Shared::entries[0]));

  /// From the block that is `distance` ranks after the owner.
  CSAKIT_DEVICE Message& message(int distance) const {
    return reinterpret_cast<Message*>(&shared_)[place_ * (task_.splits - 1) + distance - 1];
  }

  CSAKIT_DEVICE void send(const float (&sums)[kTeam]) const {
    const auto remote = [&](const void* own) { return cute::set_block_rank(shared_address(own), owner_); };
    const uint32_t to =
        remote(&message(task_.split - owner_ + (task_.split < owner_ ? task_.splits : 0))) + lane_ * sizeof(float4);
    const uint32_t barrier = remote(shared_.received.barrier(place_));
    const auto store = [&](uint32_t offset, float4 four) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
              to + offset),
          "r"(barrier), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w)
          : "memory");
    };
    if (lane_ < 16) {
      const Softmax own = shared_.softmaxes[16 * warp_ + lane_];
      store(sizeof(Message::sums), {own.top, own.base, own.total, 0});
    }
    CSAKIT_UNROLL
    for (int i = 0; i < kTeam; i += 4) store(i * 32 * sizeof(float), {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }

  CSAKIT_DEVICE void add_messages(float (&sums)[kTeam], Softmax (&whole)[2]) const {
    float weights[2];
    CSAKIT_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Softmax own = shared_.softmaxes[16 * warp_ + lane_ / 4 + 8 * side];
      float base = own.base;
#pragma unroll 1
      for (int distance = 1; distance < task_.splits; ++distance)
        base = fmaxf(base, message(distance).softmaxes[lane_ / 4 + 8 * side].y);
      weights[side] = two_to(own.base - base);
      whole[side] = {own.top, base, own.total * weights[side]};
    }
    CSAKIT_UNROLL
    for (int i = 0; i < kTeam; ++i) sums[i] *= weights[i / 2 % 2];
    int distance = 1;
#pragma unroll 1
    do {
      const Message& from = message(distance);
      CSAKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        const float4 other = from.softmaxes[lane_ / 4 + 8 * side];
        weights[side] = two_to(other.y - whole[side].base);
        whole[side].top = fmaxf(whole[side].top, other.x);
        whole[side].total = fmaf(other.z, weights[side], whole[side].total);
      }
      CSAKIT_UNROLL
      for (int i = 0; i < kTeam; i += 4) {
        const float4 four = from.sums[i / 4][lane_];
        const float values[4] = {four.x, four.y, four.z, four.w};
        CSAKIT_UNROLL
        for (int j = 0; j < 4; ++j) sums[i + j] = fmaf(values[j], weights[j / 2], sums[i + j]);
      }
    } while (++distance < task_.splits);
  }

  Shared& shared_;
  const Task& task_;
  const int warp_, lane_;
  const int owner_, place_;  ///< The block that finishes this warp's sums, and their number among those that it does.
};

}  // namespace
}  // namespace csakit
