// Maths:   rows = hidden * [wkv; wgate]^T in fp32. The hidden size is cut into slices of a fixed length, whose sums are
//          added in order, so a row has the same bits in any batch and on any number of threads.
// Traffic: a few tokens are bound by one read of the weights, many by the product. Weights are transposed as they
//          are read, so they need no prepared copy.
// Threads: a task is a block of tokens by a block of channels, whose sums stay in L2 from slice to slice.
#include "compress/project.h"
#include "cpu/product.h"
#include "cpu/threads.h"

namespace csakit {
namespace {

// Measured on Zen 5. Tiles fill the registers, and a panel takes at most 32 KiB.
constexpr int kTileTokens = 6;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanelChannels = kPanelVectors * kLanes;
/// Up to this many tokens, weights go from memory to the product with no panel.
constexpr int kStreamTokens = kRegisters == 32 ? 6 : 3;
constexpr int kStreamVectors = 2;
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
    if (tokens_ > kStreamTokens) {
      for_each_slice([&] {
        for (int channel = first_channel_; channel < end_channel_; channel += kPanelChannels) add_panel(channel);
      });
      return;
    }
    for (int channel = first_channel_; channel < end_channel_; channel += kStreamVectors * kLanes) {
      const Channels channels(params_, channel);
      for_each_slice([&] {
        add_tile<kStreamTokens, kStreamVectors>(0, channels.sums, [&](auto& tile) {
          Product::multiply_unpacked(slices_, channels.weights.data + offset_, channels.weights.stride, bytes_left(),
                                     tile);
        });
      });
    }
  }

 private:
  using Product = Operands<Cells, Bf16Coding, kSliceCells * Cells::kValues / Bf16Coding::kValues>;
  static constexpr auto kCodingAt = [](int /*word*/) { return Bf16Coding{}; };

  [[nodiscard]] int bytes_left() const { return 2 * params_.hidden_size - offset_; }
  [[nodiscard]] const uint8_t* hidden_slice(int token) const {
    return params_.hidden.row(first_token_ + token) + offset_;
  }

  void for_each_slice(const auto& body) {
    for (offset_ = 0; bytes_left() > 0; offset_ += Product::kBytes) {
      for (int token = 0; token < tokens_; ++token) {
        Product::pack_row(hidden_slice(token), bytes_left(), kCodingAt, slices_[token]);
      }
      body();
    }
  }

  /// Memory stays busy throughout: half of the next panel is fetched during the packing and half beside the product.
  void add_panel(int channel) {
    constexpr unsigned kHalf = kPanelChannels / 2;
    constexpr int kSliceLines = Product::kBytes / kLineBytes;
    const bool last = channel + kPanelChannels == end_channel_;
    const Channels channels(params_, channel);
    Rows next = Channels(params_, last ? first_channel_ : channel + kPanelChannels).weights;
    next.data += offset_ + (last ? Product::kBytes : 0);
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      Product::pack_columns(channels.weights.row(vector * kLanes) + offset_, channels.weights.stride, kLanes,
                            bytes_left(), kCodingAt, panel_, vector, [&](int offset) {
                              prefetch<kLanes / 2>(next.row(vector * kLanes / 2) + offset, next.stride);
                            });
    }
    const auto fetch_rest = [next](unsigned d) {
      constexpr unsigned kSteps = kSliceCells / kSliceLines;
      if (d % kSteps == 0) prefetch<kHalf>(next.row(kHalf) + d / kSteps * kLineBytes, next.stride);
    };
    add_tile(0, channels.sums, [&](auto& tile) { Product::multiply(slices_, panel_, tile, fetch_rest); });
    for (int token = kTileTokens; token < tokens_; token += kTileTokens) {
      for (int i = 0; last && i < kTileTokens; ++i) prefetch<kSliceLines>(hidden_slice(token + i) + Product::kBytes);
      add_tile(token, channels.sums, [&](auto& tile) { Product::multiply(slices_ + token, panel_, tile); });
    }
  }

  /// Adds what `multiply` gives for up to `Height` tokens to their sums.
  template <int Height = kTileTokens, int Vectors = kPanelVectors>
  void add_tile(int token, const Rows& sums, const auto& multiply) {
    if constexpr (Height > 1) {
      if (token + Height > tokens_) return add_tile<Height - 1, Vectors>(token, sums, multiply);
    }
    Floats tile[Height][Vectors];
    for (int i = 0; i < Height; ++i)
      prefetch<ceil_div(Vectors * kVectorBytes, kLineBytes)>(sums.row(first_token_ + token + i));
    multiply(tile);
    const bool first = offset_ == 0;
    CSAKIT_UNROLLED
    for (int i = 0; i < Height; ++i) {
      auto* row = sums.row<float>(first_token_ + token + i);
      CSAKIT_UNROLLED
      for (int j = 0; j < Vectors; ++j)
        store(row + j * kLanes, first ? tile[i][j] : load(row + j * kLanes) + tile[i][j]);
    }
  }

  typename Product::template Panel<kPanelVectors> panel_;
  const CompressParams& params_;
  Slice* slices_;
  int first_token_, tokens_, first_channel_, end_channel_;
  int offset_ = 0;  ///< Where the slice starts in a row, in bytes.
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
