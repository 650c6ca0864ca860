// Checks that a tensor can be a cache of some format.
#pragma once

#include "core/check.h"
#include "formats/cache.h"

namespace csakit {

inline Cache checked_cache(const Checker& check, ArgumentName name, const Tensor& tensor, Format format, int width,
                           int64_t page_size) {
  check.require<TypeError>(tensor.dtype == DType::kU8, name, " is paged and so must be uint8, but is ", tensor.dtype);
  check.require(format != Format::kFp4 || width == kIndexWidth, name, " is ", width, " wide, but fp4 needs width 128");
  const int shift = check.require_power_of_two({name.group, "page_size"}, page_size);
  const EntryLayout layout = layout_of(format, width);
  const int64_t bytes = page_size * (layout.data_bytes + layout.scale_bytes);
  // Only 512-wide FP8 pages are padded. Anything longer is a cache of another format or page size.
  const int64_t padded = width == kEntryWidth ? round_up<int64_t>(bytes, layout.data_bytes) : bytes;
  check.require(bytes <= tensor.shape[1] && tensor.shape[1] <= padded, "a page of ", page_size, " ",
                names_of(format).at(static_cast<size_t>(format)), " entries of width ", width, " has ", padded,
                " bytes, but ", name, " is ", tensor);
  check.require_aligned(name, tensor, layout.scale_bytes == 4 ? 4 : 16);
  return {static_cast<uint8_t*>(tensor.data), tensor.strides[0], tensor.shape[0], shift, layout, format};
}

}  // namespace csakit
