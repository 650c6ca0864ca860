// The records of a compressor plan. They are SGLang's, byte for byte; docs/formats.md lists the fields.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace csakit {

/// The rows that one entry pools.
CSAKIT_HD constexpr int window_of(int ratio) { return ratio == 4 ? 8 : ratio; }

/// A record whose first word is negative is padding.
inline constexpr int32_t kPadding = -1;
inline constexpr int64_t kMaxPlanTokens = int64_t{1} << 24;

/// One request of a decode step. Online, the row is `write_slot` and `pages[0]`.
struct alignas(16) DecodeRecord {
  int32_t seq_len = kPadding;
  int32_t write_slot = -1;
  int32_t pages[2] = {-1, -1};  ///< The state pages of the previous group and of this one.
};

/// A group that closes during a prefill or, online, a piece of one. Online, `pages` are the rows to write and to read.
struct alignas(16) EventRecord {
  int32_t seq_len = kPadding;
  uint16_t row_low = 0;  ///< The input row of the last token.
  uint8_t count = 0;     ///< Ring: the leading window rows that predate the call. Online: the piece's length.
  uint8_t row_high = 0;
  int32_t pages[2] = {-1, -1};

  CSAKIT_HD int row() const { return row_high << 16 | row_low; }
  CSAKIT_HD static EventRecord of(int seq_len, int row, int count, int32_t page0, int32_t page1) {
    return {seq_len,
            static_cast<uint16_t>(row),
            static_cast<uint8_t>(count),
            static_cast<uint8_t>(row >> 16),
            {page0, page1}};
  }
};

/// An input row that the ring keeps.
struct alignas(8) WriteRecord {
  int32_t row = kPadding;
  int32_t slot = -1;
};

/// A token that closes a group or that the state keeps, in a plan that leaves the state's addresses open.
struct alignas(16) TokenRecord {
  int32_t row = kPadding;
  int32_t request = -1;
  int32_t position = -1;
  int32_t count = -1;  ///< As in `EventRecord`.
};

static_assert(sizeof(TokenRecord) == 16);
static_assert(sizeof(DecodeRecord) == 16 && sizeof(EventRecord) == 16 && sizeof(WriteRecord) == 8);

}  // namespace csakit
