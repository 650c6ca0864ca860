// The library as a C++ program uses it, through the public headers alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "csakit/compress.h"
#include "csakit/select.h"

namespace csakit {
namespace {

class Caller : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (!supports({}, GetParam())) GTEST_SKIP() << "this build or this CPU lacks the path";
  }

  static Context context() { return {.device = {}, .backend = GetParam(), .threads = 2}; }
};

TEST_P(Caller, PlansAndCompresses) {
  constexpr int kTokens = 9;
  constexpr int kWidth = 128;
  constexpr int kColumns = 4 * kWidth;
  int32_t length = kTokens;
  int32_t slot = 0;
  int32_t page = 1;
  alignas(16) std::array<uint8_t, 2 * 16> events{};
  alignas(16) std::array<uint8_t, 8 * 8> writes{};
  std::array<int32_t, kTokens> locations{};
  Plan plan;
  plan.seq_lens = plan.new_lens = Tensor::dense(&length, DType::kI32, {1});
  plan.slots = Tensor::dense(&slot, DType::kI32, {1});
  plan.page_table = Tensor::dense(&page, DType::kI32, {1, 1});
  plan.events = Tensor::dense(events.data(), DType::kU8, {2, 16});
  plan.writes = Tensor::dense(writes.data(), DType::kU8, {8, 8});
  plan.locations = Tensor::dense(locations.data(), DType::kI32, {kTokens});
  plan.tokens = kTokens;
  plan.page_size = 2;
  run(plan, context());
  ASSERT_EQ(locations, (std::array{-1, -1, -1, 2, -1, -1, -1, 3, -1}));

  // Token t has the value t and the score 0, so an entry is the mean of its window's positions.
  std::vector<float> rows(kTokens * size_t{kColumns});
  for (int t = 0; t < kTokens; ++t) std::fill_n(rows.begin() + t * kColumns, 2 * kWidth, static_cast<float>(t));
  std::vector<float> ape(8 * size_t{kWidth});
  std::vector<float> state(8 * size_t{kColumns});
  std::vector<float> pooled(2 * size_t{kWidth});
  std::vector<float> norm_weight(kWidth, -2.5F);
  std::vector<float> freqs(kTokens * size_t{64});
  for (size_t i = 0; i < freqs.size(); i += 2) freqs[i] = 1;
  std::vector<uint16_t> cache(4 * size_t{kWidth});
  Compress compress;
  compress.events = plan.events;
  compress.writes = plan.writes;
  compress.locations = plan.locations;
  compress.freqs = Tensor::dense(freqs.data(), DType::kF32, {kTokens, 64});
  compress.index.rows = Tensor::dense(rows.data(), DType::kF32, {kTokens, kColumns});
  compress.index.ape = Tensor::dense(ape.data(), DType::kF32, {8, kWidth});
  compress.index.norm_weight = Tensor::dense(norm_weight.data(), DType::kF32, {kWidth});
  compress.index.state = Tensor::dense(state.data(), DType::kF32, {2, 4, kColumns});
  compress.index.pooled = Tensor::dense(pooled.data(), DType::kF32, {2, kWidth});
  compress.index.cache = Tensor::dense(cache.data(), DType::kU8, {2, 4 * kWidth});
  compress.index.format = Format::kBf16;
  compress.index.page_size = 2;
  compress.index.hadamard = false;
  EXPECT_EQ(workspace_bytes(compress, context()), 0);
  run(compress, context());

  for (int i = 0; i < 2 * kWidth; ++i) {
    ASSERT_EQ(pooled[i], i < kWidth ? 1.5F : 3.5F) << "at " << i;
    ASSERT_EQ(cache[i], 0) << "at " << i << " of the unused page";
    ASSERT_EQ(cache[2 * kWidth + i], 0xC020) << "at " << i;
  }
  EXPECT_EQ(state[0], 8.0F) << "the ninth token takes the ring's first row";
}

class TopkCaller : public Caller {
 protected:
  TopkCaller() {
    op.scores = Tensor::dense(scores.data(), DType::kF32, {2, 5});
    op.lengths = Tensor::dense(lengths.data(), DType::kI64, {2});
    op.indices = Tensor::dense(indices.data(), DType::kI32, {2, 3});
    op.k = 3;
  }

  std::array<float, 10> scores{1, 5, 1, -2, 7, 3, 4, 9, 9, 9};
  std::array<int64_t, 2> lengths{5, 2};
  std::array<int32_t, 6> indices{};
  Topk op;
};

TEST_P(TopkCaller, Selects) {
  run(op, context());
  EXPECT_EQ(indices, (std::array{0, 1, 4, 0, 1, -1}));
}

TEST_P(TopkCaller, CatchesTheLibrarysErrors) {
  op.k = 2;
  EXPECT_THROW(run(op, context()), ValueError);
  op.k = 3;
  op.scores.dtype = DType::kI32;
  EXPECT_THROW(run(op, context()), TypeError);
  EXPECT_EQ(indices, (std::array<int32_t, 6>{}));
}

auto cpu_paths() { return testing::Values(Backend::kBaseline, Backend::kAvx2, Backend::kAvx512, Backend::kAmx); }

std::string path_name(const testing::TestParamInfo<Backend>& info) {
  return std::string(names_of(info.param).at(static_cast<size_t>(info.param)));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Caller, cpu_paths(), path_name);
INSTANTIATE_TEST_SUITE_P(Cpu, TopkCaller, cpu_paths(), path_name);

}  // namespace
}  // namespace csakit
