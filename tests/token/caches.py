"""Many layers' 512-wide FP8 caches, for the calls that take their addresses."""

import torch

from tests.reference.cache import Layout
from tests.reference.compare import expect_same


def places(locations, page_size):
    """The offsets of all 584 bytes of each entry. Without a page size, entries follow each other."""
    locations = locations.long()[:, None]
    if page_size is None:
        return 584 * locations + torch.arange(584)
    start, entry = locations // page_size * Layout("fp8", 512, page_size).page_bytes, locations % page_size
    return start + torch.cat([576 * entry + torch.arange(576), 576 * page_size + 8 * entry + torch.arange(8)], 1)


class Caches:
    """Random bytes, on the device or in host memory that it can reach."""

    def __init__(self, layers, entries, page_size, device, host=False):
        size = 584 * entries if page_size is None else entries // page_size * Layout("fp8", 512, page_size).page_bytes
        self.page_size = page_size
        self.before = torch.randint(256, (layers, size + 8), dtype=torch.uint8)
        pinned = host and device.type == "cuda"
        self.bytes = self.before.pin_memory() if pinned else self.before.to(device, copy=True)
        self.addresses = torch.tensor([layer.data_ptr() for layer in self.bytes], dtype=torch.uint64).to(device)

    def expect_copied(self, sources, here, there):
        __tracebackhide__ = True
        if self.addresses.is_cuda:
            torch.cuda.synchronize()
        wanted, real = self.before.clone(), (here >= 0) & (there >= 0)
        wanted[:, places(there[real], self.page_size)] = sources.before[:, places(here[real], sources.page_size)]
        expect_same(self.bytes, wanted, "targets [layer, byte]")
        expect_same(sources.bytes, sources.before, "sources [layer, byte]")
