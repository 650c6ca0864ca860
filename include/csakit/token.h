// What is done to each token on its way into and out of attention: norms, RoPE, and the stores into caches.
//
// Arithmetic is fp32, and only the roundings named here happen. RoPE turns the last 64 channels of a head as 32
// adjacent pairs. `freqs` holds each position's cosines and sines; a position outside it takes its nearest row.
#pragma once

#include <cstdint>

#include "csakit/context.h"
#include "csakit/description.h"

namespace csakit {

/// Rotates heads in place. Their other channels are neither read nor written, and rows need no alignment.
struct Rope {
  static constexpr const char* kName = "rope";

  Out q, k;  ///< Two sets of heads of one dtype, at least 64 wide.
  In freqs, positions;
  bool inverse = false;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("q", op.q, floats, {"tokens", "q_heads", "width"});
    arg("k", op.k, floats, {"tokens", "k_heads", "width"}, kOptional);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kAligned);
    arg("positions", op.positions, ints, {"tokens"});
    arg("inverse", op.inverse);
  }
};

/// RMSNorm of each head, rounded to the input's dtype, and then RoPE, rounded again. The width is a multiple of 64.
struct NormRope {
  static constexpr const char* kName = "norm_rope";

  In input;  ///< May be `output` itself, but must not overlap it otherwise. Without it the call works in place.
  /// Of the input's dtype, or e4m3. That is a further, unscaled rounding, which saturates at 448 and keeps NaN.
  Out output;
  In weight;  ///< Multiplies as it is, not as 1 + weight.
  In freqs, positions;
  double eps = 1e-6;
  bool normalize = true;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("input", op.input, floats, {"tokens", "heads", "width"}, kOptional | kAligned);
    arg("output", op.output, floats | e4m3, {"tokens", "heads", "width"}, kAligned);
    arg("weight", op.weight, floats, {"width"}, kOptional | kAligned);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kAligned);
    arg("positions", op.positions, ints, {"tokens"});
    arg("eps", op.eps);
    arg("normalize", op.normalize);
  }
};

/// Codes rows of 512 or 128 channels into a cache, after an optional RMSNorm and an optional RoPE.
///
/// Nothing is rounded before the format's own coding. A location outside the cache stores nothing, and one that is
/// repeated ends with unspecified bytes. FP8 hides NaN: it is stored as +448, and scales ignore it.
struct StoreEntries {
  static constexpr const char* kName = "store_entries";

  In rows;
  Out cache;
  In locations;
  In weight;            ///< Asks for the norm.
  In freqs, positions;  ///< Together they ask for RoPE.
  Format format = Format::kFp8;
  int64_t page_size = 64;
  double eps = 1e-6;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("rows", op.rows, floats, {"tokens", "width"}, kAligned);
    arg("cache", op.cache, u8, {"pages", "page_bytes"});
    arg("locations", op.locations, ints, {"tokens"});
    arg("weight", op.weight, floats, {"width"}, kOptional | kAligned);
    arg("freqs", op.freqs, f32, {"max_positions", 64}, kOptional | kAligned);
    arg("positions", op.positions, ints, {"tokens"}, kOptional);
    arg("format", op.format);
    arg("page_size", op.page_size);
    arg("eps", op.eps);
  }
};

/// Decodes entries of a 512-wide FP8 cache. A location outside the cache gives zeros.
struct LoadEntries {
  static constexpr const char* kName = "load_entries";

  In cache, locations;
  Out rows;
  int64_t page_size = 64;

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("cache", op.cache, u8, {"pages", "page_bytes"});
    arg("locations", op.locations, ints, {"tokens"});
    arg("rows", op.rows, floats, {"tokens", 512}, kAligned);
    arg("page_size", op.page_size);
  }
};

/// Copies the same 512-wide FP8 entries between the caches of many layers: all 584 bytes of each.
///
/// Caches are given by their addresses, multiples of 8 that the call's device can reach, such as pinned host memory.
/// A pair with a negative location is skipped. The addresses and all other locations are trusted.
struct CopyEntries {
  static constexpr const char* kName = "copy_entries";

  In sources;
  Out targets;  ///< What it points to is written, not the vector itself.
  In source_locations, target_locations;
  int64_t page_size = 64;
  bool flat_targets = false;  ///< Targets have no pages: entry i is the 584 bytes from 584 i, data and then scales.
  int64_t max_blocks = 0;     ///< If not zero, the copy occupies at most this many of a GPU's multiprocessors.

  static void describe(auto& op, auto& arg) {
    using namespace description;
    arg("sources", op.sources, i64, {"layers"});
    arg("targets", op.targets, i64, {"layers"});
    arg("source_locations", op.source_locations, ints, {"entries"});
    arg("target_locations", op.target_locations, ints, {"entries"});
    arg("page_size", op.page_size);
    arg("flat_targets", op.flat_targets);
    arg("max_blocks", op.max_blocks);
  }
};

CSAKIT_API void run(const Rope& op, const Context& context);
CSAKIT_API void run(const NormRope& op, const Context& context);
CSAKIT_API void run(const StoreEntries& op, const Context& context);
CSAKIT_API void run(const LoadEntries& op, const Context& context);
CSAKIT_API void run(const CopyEntries& op, const Context& context);

}  // namespace csakit
