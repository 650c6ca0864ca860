// Maths:   rows = hidden * [wkv; wgate]^T in fp32. The hidden size is cut into slices of a fixed length, whose sums are
//          added in order, so a row has the same bits in any batch and on any number of threads.
// Traffic: a few tokens are bound by one read of the weights, many by the product. Weights are transposed a panel at a
//          time into L1, so they need no prepared copy.
// Threads: a task is a block of tokens by a block of channels, whose sums stay in L2 from slice to slice.
#include "compress/project.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace csakit {
namespace {

constexpr int kTileTokens = 6;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanelChannels = kPanelVectors * kLanes;
constexpr int kSliceCells = 128;
constexpr int kMaxTaskTokens = 384;
constexpr int kMinTaskChannels = 64;
constexpr int kMaxTaskChannels = 256;

using Slice = uint32_t[kSliceCells];

/// The size of tasks. Channels are numbered through the rows of both branches.
struct Blocking {
  int tokens = 0, channels = kMinTaskChannels;
  int token_blocks = 0, channel_blocks = 0;

  Blocking(const CompressParams& params, int threads) {
    const int all_tokens = greater(params.plan.tokens, 1);
    int all_channels = 0;
    for (int b = 0; b < params.branch_count; ++b) all_channels += params.branches[b].columns();
    tokens = round_up(ceil_div(all_tokens, ceil_div(all_tokens, kMaxTaskTokens)), kTileTokens);
    token_blocks = ceil_div(all_tokens, tokens);
    // Wide tasks pack the tokens less often, but each thread needs several tasks to even out the load.
    while (channels < lesser(kMaxTaskChannels, 4 * tokens) &&
           int64_t{token_blocks} * (all_channels / (2 * channels)) >= 4 * int64_t{threads}) {
      channels *= 2;
    }
    channel_blocks = all_channels / channels;
  }

  [[nodiscard]] int64_t tasks() const { return int64_t{token_blocks} * channel_blocks; }
};

/// The weights and the sums of the channels from one on.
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
};

template <class Cells>
class Task {
 public:
  Task(const CompressParams& params, const Blocking& blocking, int64_t index, Slice* slices)
      : params_(params),
        slices_(slices),
        first_token_(static_cast<int>(index / blocking.channel_blocks) * blocking.tokens),
        tokens_(lesser(blocking.tokens, params.plan.tokens - first_token_)),
        first_channel_(static_cast<int>(index % blocking.channel_blocks) * blocking.channels),
        end_channel_(first_channel_ + blocking.channels) {}

  void run() {
    const int row_bytes = 2 * params_.hidden_size;
    const auto coding_at = [](int /*word*/) { return Bf16Coding{}; };
    for (int offset = 0; offset < row_bytes; offset += Product::kBytes) {
      for (int token = 0; token < tokens_; ++token) {
        Product::pack_row(params_.hidden.row(first_token_ + token) + offset, row_bytes - offset, coding_at,
                          slices_[token]);
      }
      for (int channel = first_channel_; channel < end_channel_; channel += kPanelChannels) {
        const Channels channels(params_, channel);
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          Product::pack_columns(channels.weights.row(vector * kLanes) + offset, channels.weights.stride, kLanes,
                                row_bytes - offset, coding_at, panel_, vector);
        }
        add_tiles<kTileTokens>(0, channels.sums, offset == 0);
      }
    }
  }

 private:
  using Product = Operands<Cells, Bf16Coding, kSliceCells * Cells::kValues / Bf16Coding::kValues>;

  /// Adds the panel's product with the tokens from `token` on: tiles of `Height`, then one lower tile.
  template <int Height>
  void add_tiles(int token, const Rows sums, bool first_slice) {
    for (; token + Height <= tokens_; token += Height) {
      Floats tile[Height][kPanelVectors];
      Product::multiply(slices_ + token, panel_, tile);
      CSAKIT_UNROLLED
      for (int i = 0; i < Height; ++i) {
        CSAKIT_UNROLLED
        for (int j = 0; j < kPanelVectors; ++j) {
          float* sum = sums.row<float>(first_token_ + token + i) + j * kLanes;
          store(sum, first_slice ? tile[i][j] : load(sum) + tile[i][j]);
        }
      }
    }
    if constexpr (Height > 1) add_tiles<Height - 1>(token, sums, first_slice);
  }

  typename Product::template Panel<kPanelVectors> panel_;
  const CompressParams& params_;
  Slice* slices_;
  int first_token_, tokens_, first_channel_, end_channel_;
};

}  // namespace

template <>
void reserve_scratch<kTarget>(CompressParams& params, const Context& context, Arena& arena) {
  for (int b = 0; b < params.branch_count; ++b) {
    // The extra line keeps a tile's rows out of each other's cache sets.
    const int64_t stride = params.branches[b].columns() * int64_t{sizeof(float)} + kLineBytes;
    params.branches[b].rows = {arena.take<uint8_t>(params.plan.tokens * stride), stride, 0, DType::kF32};
  }
  const Blocking blocking(params, context.threads);
  const int threads = threads_for(context.threads, blocking.tasks());
  params.scratch = arena.take<uint8_t>(int64_t{sizeof(Slice)} * blocking.tokens * threads);
}

void CSAKIT_TARGET::project(const CompressParams& params, int threads) {
  const Blocking blocking(params, threads);
  with_cells([&]<class Cells>() {
    for_each_task(threads, blocking.tasks(), [&](int64_t task, int thread) {
      Task<Cells>(params, blocking, task, reinterpret_cast<Slice*>(params.scratch) + thread * blocking.tokens).run();
    });
  });
}

}  // namespace csakit
