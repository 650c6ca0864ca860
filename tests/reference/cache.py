"""Where an entry's bytes lie in a cache, and which bytes are right for given values."""

from dataclasses import dataclass

import torch

from tests.reference import numbers
from tests.reference.compare import expect_none, expect_within

# Data bytes, scale bytes, and the distance between scales.
_SIZES = {
    ("fp8", 512): (576, 7, 8),
    ("bf16", 512): (1024, 0, 0),
    ("fp8", 128): (128, 4, 4),
    ("fp4", 128): (64, 4, 4),
    ("bf16", 128): (256, 0, 0),
}
KINDS = list(_SIZES)


@dataclass(frozen=True)
class Layout:
    """An entry is handled as one row of bytes: its data, then its scales."""

    format: str
    width: int
    page_size: int = 64

    @property
    def data_bytes(self):
        return _SIZES[self.format, self.width][0]

    @property
    def page_bytes(self):
        data, _, scale_stride = _SIZES[self.format, self.width]
        size = self.page_size * (data + scale_stride)
        return size + -size % data if self.width == 512 else size

    def places(self, locations):
        """The index that picks the locations' entries out of a `[pages, page bytes]` cache."""
        data, scales, scale_stride = _SIZES[self.format, self.width]
        locations = torch.as_tensor(locations, dtype=torch.int64)[:, None]
        entry = locations % self.page_size
        columns = [
            data * entry + torch.arange(data),
            data * self.page_size + scale_stride * entry + torch.arange(scales),
        ]
        return locations // self.page_size, torch.cat(columns, 1)

    def pages_of(self, entries):
        """An indexer cache whose location i holds `entries[i]`."""
        pages = entries.view(-1, self.page_size, entries.shape[1])
        return torch.cat([pages[..., : self.data_bytes].flatten(1), pages[..., self.data_bytes :].flatten(1)], 1)

    def values(self, entries):
        codes, scales, plain = self._parts(entries)
        return plain if codes is None else torch.cat([(codes * scales).flatten(1), plain], 1)

    def expect_coded(self, entries, bounds, what):
        """The entries are the format's coding of some values within `bounds`."""
        __tracebackhide__ = True
        codes, scales, plain = self._parts(entries)
        coded = self.width - plain.shape[1]
        wanted = bounds.through(lambda end: end[:, coded:]).rounded(torch.bfloat16)
        expect_within(plain, wanted, f"{what}, bf16 values [entry, channel - {coded}]")
        if codes is None:
            return
        groups = bounds.through(lambda end: end[:, :coded].reshape(codes.shape))
        largest, nearest = (6, numbers.nearest_e2m1) if self.format == "fp4" else (448, numbers.nearest_e4m3)
        wanted = groups.magnitude().through(lambda end: end.amax(2, keepdim=True).float().clamp(min=1e-4).double())
        wanted = wanted.through(lambda amax: amax / largest).rounded(torch.float32)
        scaled = groups.through(lambda end: end / scales)
        if (self.format, self.width) == ("fp8", 128):
            # A reciprocal and a product, and up to three roundings where a query's scale is recovered from its weight.
            wanted, scaled = wanted.widened(3), scaled.widened(5)
        else:
            wanted = wanted.through(numbers.power_of_two_above)
        expect_within(scales[..., 0], wanted.through(lambda end: end[..., 0]), f"{what}, scales [entry, group]")
        wanted = scaled.through(lambda end: nearest(end).flatten(1))
        expect_within(codes.flatten(1), wanted, f"{what}, codes [entry, channel]")
        if self.format == "fp4":
            expect_none((codes == 0) & codes.signbit(), what, lambda _: "the code of -0")

    def _parts(self, entries):
        """Codes `[entries, groups, channels]`, their scales `[entries, groups, 1]`, and the channels kept in bf16."""

        def field(begin, end, dtype):
            return entries[:, begin:end].flatten().clone().view(dtype).unflatten(0, (len(entries), -1)).double()

        none = torch.empty(len(entries), 0, dtype=torch.float64)
        if self.format == "bf16":
            return None, None, field(0, None, torch.bfloat16)
        if self.format == "fp4":
            codes = numbers.from_e2m1(entries[:, :64]).unflatten(1, (4, 32))
            return codes, numbers.from_ue8m0(entries[:, 64:, None]), none
        if self.width == 128:
            return numbers.from_e4m3(entries[:, None, :128]), field(128, None, torch.float32)[..., None], none
        codes = numbers.from_e4m3(entries[:, :448]).unflatten(1, (7, 64))
        return codes, numbers.from_ue8m0(entries[:, 576:, None]), field(448, 576, torch.bfloat16)
