// Compresses a prompt in which four tokens stand out, selects their entry and attends to it, on the CPU.
#include <csakit/attend.h>
#include <csakit/compress.h>
#include <csakit/select.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iostream>
#include <list>
#include <numeric>
#include <vector>

namespace {

using csakit::DType;
using csakit::Tensor;

constexpr int kTokens = 64;
constexpr int kEntries = kTokens / 4;
constexpr int kNeedle = 5;
constexpr uint16_t kOne = 0x3F80;  // In bf16.

/// The library owns no memory, so the program keeps it here.
class Memory {
 public:
  template <class T>
  Tensor filled(DType type, std::initializer_list<int64_t> shape, T value) {
    const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    void* data = blocks_.emplace_back(count * sizeof(T)).data();
    std::fill_n(static_cast<T*>(data), count, value);
    return Tensor::dense(data, type, shape);
  }

  Tensor ints(std::initializer_list<int64_t> shape, int32_t value = 0) { return filled(DType::kI32, shape, value); }
  Tensor floats(std::initializer_list<int64_t> shape, float value = 0) { return filled(DType::kF32, shape, value); }
  Tensor bytes(std::initializer_list<int64_t> shape) { return filled(DType::kU8, shape, uint8_t{0}); }

 private:
  std::list<std::vector<std::byte>> blocks_;
};

/// A compressor with projected rows. Values are -1, except in the needle's group, and scores favour a token's own
/// group.
csakit::Branch new_branch(Memory& memory, int64_t width, int64_t entry_bytes) {
  csakit::Branch branch;
  branch.rows = memory.floats({kTokens, 4 * width}, -1);
  for (int64_t token = 0; token < kTokens; ++token) {
    float* row = static_cast<float*>(branch.rows.data) + token * 4 * width;
    if (token / 4 == kNeedle) std::fill_n(row + width, width, 1.0F);
    std::fill_n(row + 3 * width, width, 100.0F);
  }
  branch.ape = memory.floats({4, 2 * width});
  branch.norm_weight = memory.floats({width}, 1);
  branch.state = memory.floats({2, 4, 4 * width});
  branch.cache = memory.bytes({1, 64 * entry_bytes});
  return branch;
}

bool finds_the_needle() {
  const auto context = csakit::Context::on({}, /*threads=*/2);
  Memory memory;
  const Tensor page_table = memory.ints({1, 1});
  const Tensor freqs = memory.floats({kTokens, 64});
  for (int i = 0; i < kTokens * 64; i += 2) static_cast<float*>(freqs.data)[i] = 1;

  csakit::Plan plan;
  plan.seq_lens = plan.new_lens = memory.ints({1}, kTokens);
  plan.slots = memory.ints({1});
  plan.page_table = page_table;
  plan.events = memory.bytes({kEntries, 16});
  plan.writes = memory.bytes({8, 8});
  plan.locations = memory.ints({kTokens});
  plan.tokens = kTokens;
  run(plan, context);

  csakit::Compress compress;
  compress.events = plan.events;
  compress.writes = plan.writes;
  compress.locations = plan.locations;
  compress.freqs = freqs;
  compress.main = new_branch(memory, 512, 584);
  compress.index = new_branch(memory, 128, 132);
  run(compress, context);

  csakit::PrepareQueries prepare;
  prepare.raw.queries = memory.filled(DType::kBf16, {1, 1, 128}, kOne);
  prepare.raw.weights = memory.floats({1, 1}, 1);
  prepare.raw.positions = memory.ints({1}, kTokens - 1);
  prepare.freqs = freqs;
  prepare.codes = memory.filled(DType::kE4m3, {1, 1, 128}, uint8_t{0});
  prepare.head_weights = memory.floats({1, 1});
  run(prepare, context);

  csakit::IndexTopk select;
  select.inputs.queries = prepare.codes;
  select.inputs.weights = prepare.head_weights;
  select.inputs.keys = compress.index.cache;
  select.inputs.lengths = memory.ints({1}, kEntries);
  select.inputs.page_table = page_table;
  select.picks.indices = memory.ints({1, 1});
  select.workspace = memory.bytes({workspace_bytes(select, context)});
  run(select, context);

  csakit::SparseAttention attend;
  attend.heads.queries = memory.filled(DType::kBf16, {1, 1, 512}, kOne);
  attend.heads.output = memory.filled(DType::kBf16, {1, 1, 512}, uint16_t{0});
  attend.compressed.cache = compress.main.cache;
  attend.compressed.listing.indices = select.picks.indices;
  run(attend, context);

  const int32_t pick = *static_cast<const int32_t*>(select.picks.indices.data);
  const auto* output = static_cast<const uint16_t*>(attend.heads.output.data);
  const auto ones = std::count(output, output + 512, kOne);
  std::cout << "picked entry " << pick << ", and " << ones << " of 512 outputs have its value\n";
  return pick == kNeedle && ones == 512;
}

}  // namespace

int main() {
  try {
    return finds_the_needle() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
