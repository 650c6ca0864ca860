// Maths:   rows = hidden * [wkv; wgate]^T in fp32. The hidden size is cut into slices of a fixed length, whose sums are
//          added in order, so a row has the same bits in any batch and on any number of threads.
// Traffic: bound by the product. Weights are transposed as they are read, so they need no prepared copy. A few tokens
//          would not repay that, and take `DotProjection` unless their bits must not depend on the batch.
// Threads: a task is a block of tokens by a block of channels, whose sums stay in L2 from slice to slice.
#include <type_traits>

#include "compress/project.h"
#include "compress/project_dots.h"
#include "cpu/packing.h"
#include "cpu/product.h"
#include "cpu/threads.h"

#ifdef __AVX512F__
#include "compress/project_amx.h"
#endif

namespace csakit {
namespace {

// Measured on Zen 5. Tiles fill the registers, and a panel takes at most 32 KiB.
constexpr int kTileTokens = SingleCells::kRows;
constexpr int kPanelChannels = kTileVectors * kLanes;
constexpr int kSliceCells = 128;
constexpr int kMaxTaskTokens = 384;
constexpr int kMinTaskChannels = 64;
constexpr int kMaxTaskChannels = 256;

using Slice = uint32_t[kSliceCells];

/// The size of tasks.
struct Blocking {
  int tokens = 0, channels = kMinTaskChannels;
  int token_blocks = 0, channel_blocks = 0;

  Blocking(const CompressParams& params, int threads) {
    const int all_tokens = greater(params.plan.tokens, 1);
    const int all_channels = Channels::count(params);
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
    for (offset_ = 0; bytes_left() > 0; offset_ += Pack::kBytes) {
      for (int token = 0; token < tokens_; ++token) {
        Pack::row(hidden_slice(token), bytes_left(), kPlainWords, slices_[token]);
      }
      for (int channel = first_channel_; channel < end_channel_; channel += kPanelChannels) add_panel(channel);
    }
  }

 private:
  using Pack = Packing<Cells, Bf16Coding, kSliceCells * Cells::kValues / Bf16Coding::kValues>;

  [[nodiscard]] int bytes_left() const { return 2 * params_.hidden_size - offset_; }
  [[nodiscard]] const uint8_t* hidden_slice(int token) const {
    return params_.hidden.row(first_token_ + token) + offset_;
  }

  /// Memory stays busy throughout: half of the next panel is fetched during the packing and half beside the product.
  void add_panel(int channel) {
    constexpr unsigned kHalf = kPanelChannels / 2;
    constexpr int kSliceLines = Pack::kBytes / kLineBytes;
    const bool last = channel + kPanelChannels == end_channel_;
    const Channels channels(params_, channel);
    Rows next = Channels(params_, last ? first_channel_ : channel + kPanelChannels).weights;
    next.data += offset_ + (last ? Pack::kBytes : 0);
    for (int vector = 0; vector < kTileVectors; ++vector) {
      Pack::columns(channels.weights.row(vector * kLanes) + offset_, channels.weights.stride, kLanes, bytes_left(),
                    kPlainWords, matrix(panel_).from(0, vector * kLanes),
                    [&](int offset) { prefetch<kLanes / 2>(next.row(vector * kLanes / 2) + offset, next.stride); });
    }
    const auto fetch_rest = [next](unsigned d) {
      constexpr unsigned kSteps = kSliceCells / kSliceLines;
      if (d % kSteps == 0) prefetch<kHalf>(next.row(kHalf) + d / kSteps * kLineBytes, next.stride);
    };
    add_tile(channels, 0, fetch_rest);
    for (int token = kTileTokens; token < tokens_; token += kTileTokens) {
      for (int i = 0; last && i < kTileTokens; ++i) prefetch<kSliceLines>(hidden_slice(token + i) + Pack::kBytes);
      add_tile(channels, token);
    }
  }

  [[nodiscard]] Matrix<float> sums_at(const Channels& channels, int token) const {
    return {channels.sums.row<float>(first_token_ + token), channels.sums.stride / 4};
  }

  template <class Beside = Nothing>
  void add_tile(const Channels& channels, int token, Beside beside = {}) {
    const int height = lesser(kTileTokens, tokens_ - token);
    const Matrix<float> sums = sums_at(channels, token);
    for (int i = 0; i < height; ++i) {
      prefetch<ceil_div(4 * kPanelChannels, kLineBytes)>(reinterpret_cast<const uint8_t*>(sums[i]));
    }
    Cells::multiply(
        Product{matrix(slices_ + token), matrix(panel_), sums, height, kTileVectors, kSliceCells, offset_ > 0}, beside);
  }

  alignas(kLineBytes) uint32_t panel_[kSliceCells][kPanelChannels];
  const CompressParams& params_;
  Slice* slices_;
  int first_token_, tokens_, first_channel_, end_channel_;
  int offset_ = 0;  ///< Where the slice starts in a row, in bytes.
};

template <class Cells>
void project_with(const CompressParams& params, int threads, std::type_identity<Cells> /*cells*/) {
  if (DotProjection<Cells>::suits(params)) return DotProjection<Cells>(params).run(threads);
  const Blocking blocking(params, threads);
  for_each_task(threads, blocking.tasks(), [&](int64_t task, int thread) {
    Task<Cells>(params, blocking, task, reinterpret_cast<Slice*>(params.scratch) + thread * blocking.tokens).run();
  });
}

template <class Cells>
int64_t scratch_bytes(const CompressParams& params, int threads, std::type_identity<Cells> /*cells*/) {
  // Tiles always have their room, so the size does not jump where they take over from dot products.
  const Blocking blocking(params, threads);
  const int64_t tiles = int64_t{sizeof(Slice)} * blocking.tokens * threads_for(threads, blocking.tasks());
  if (!DotProjection<Cells>::suits(params)) return tiles;
  return greater<int64_t>(tiles, DotProjection<Cells>(params).scratch_bytes());
}

#ifdef __AVX512F__
void project_with(const CompressParams& params, int threads, std::type_identity<AmxCells> /*cells*/) {
  AmxProjection(params, threads).run();
}

int64_t scratch_bytes(const CompressParams& params, int threads, std::type_identity<AmxCells> /*cells*/) {
  return AmxProjection(params, threads).scratch_bytes();
}
#endif

}  // namespace

template <>
void reserve_scratch<kTarget>(CompressParams& params, const Context& context, Arena& arena) {
  for (int b = 0; b < params.branch_count; ++b) {
    // The extra line keeps a tile's rows out of each other's cache sets.
    const int64_t stride = params.branches[b].columns() * int64_t{sizeof(float)} + kLineBytes;
    params.branches[b].rows = {arena.take<uint8_t>(params.plan.tokens * stride), stride, 0, DType::kF32};
  }
  with_cells(context.backend, [&]<class Cells>() {
    params.scratch = arena.take<uint8_t>(scratch_bytes(params, context.threads, std::type_identity<Cells>()));
  });
}

void CSAKIT_TARGET::project(const CompressParams& params, const Context& context) {
  with_cells(context.backend,
             [&]<class Cells>() { project_with(params, context.threads, std::type_identity<Cells>()); });
}

}  // namespace csakit
