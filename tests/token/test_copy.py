"""Copies of entries between caches that are given by their addresses."""

import pytest
import torch

import csakit
from tests.core.harness import captured, ints, past_4_gib
from tests.core.properties import property_of
from tests.reference.compare import expect_same
from tests.token.caches import Caches, places


@pytest.mark.sanitize
@pytest.mark.parametrize("flat", [False, True], ids=["paged", "flat"])
@pytest.mark.parametrize(("page_size", "max_blocks"), [(64, 0), (2, 1), (256, 4)])
def test_copies_whole_entries_and_nothing_else(device, flat, page_size, max_blocks):
    sources, targets = Caches(3, 256, page_size, device), Caches(3, 256, None if flat else page_size, device, host=True)
    here, there = torch.randperm(256)[:70], torch.randperm(256, dtype=torch.int32)[:70]
    here[5], there[9] = -1, -(2**31)
    options = {"page_size": page_size, "flat_targets": flat, "max_blocks": max_blocks}
    csakit.copy_entries(sources.addresses, targets.addresses, here.to(device), there.to(device), **options)
    targets.expect_copied(sources, here, there)


def test_copies_back_from_the_host(device):
    sources, targets = Caches(2, 128, 64, device, host=True), Caches(2, 128, 64, device)
    here, there = ints([127, 0, 0]), ints([1, 64, 63])
    csakit.copy_entries(sources.addresses, targets.addresses, here.to(device), there.to(device))
    targets.expect_copied(sources, here, there)


def test_an_entry_may_lie_past_4_gib(device):
    sources, far = Caches(1, 64, 64, device), past_4_gib(device)
    location = (1 << 32) // 584 + 1
    vectors = (torch.tensor([value], device=device) for value in (far.data_ptr(), 7, location))
    csakit.copy_entries(sources.addresses, *vectors, flat_targets=True)
    expect_same(far[584 * location :][:584], sources.before[0, places(ints([7]), 64)[0]], "the entry")


def test_a_graph_copies_the_locations_of_its_replay(cuda):
    sources, targets = Caches(2, 128, 64, cuda), Caches(2, 128, 64, cuda, host=True)
    locations = torch.full((2, 3), -1, device=cuda)
    replay = captured(lambda: csakit.copy_entries(sources.addresses, targets.addresses, *locations))
    locations.copy_(torch.tensor([[3, 100, -1], [70, 2, 5]]))
    replay()
    targets.expect_copied(sources, *locations.cpu())


def test_no_entries(device):
    caches, none = Caches(2, 64, 64, device), ints([])
    csakit.copy_entries(caches.addresses, caches.addresses, none.to(device), none.to(device))
    caches.expect_copied(caches, none, none)


@property_of("copy_entries")
def test_any_call(device, draw):
    layers, page_size, flat = draw.size(1, 9), 1 << draw.randrange(9), draw.flip()
    sources = Caches(layers, 512, page_size, device, host=draw.flip(0.3))
    targets = Caches(layers, 512, None if flat else page_size, device, host=draw.flip(0.3))
    count = draw.size(0, 512)
    here, there = draw.indices(torch.randint(-9, 512, (count,))), draw.indices(torch.randperm(521)[:count] - 9)
    options = {"page_size": page_size, "flat_targets": flat, "max_blocks": draw.size(0, 200)}
    csakit.copy_entries(sources.addresses, targets.addresses, here.to(device), there.to(device), **options)
    targets.expect_copied(sources, here, there)
