"""Compressor plans, token by token. A record is a tuple of 32-bit words."""

from dataclasses import dataclass

import torch

DECODE_PADDING = (-1, -1, -1, -1)
EVENT_PADDING = (-1, 0, -1, -1)
WRITE_PADDING = (-1, -1)


def window_of(ratio):
    return {4: 8, 128: 128}[ratio]


def first_needed(length, ratio):
    """The earliest position that a later entry of a request this long will pool. It may be negative."""
    return length // ratio * ratio - (window_of(ratio) - ratio)


def event(seq_len, row, count, first_page, second_page):
    return seq_len, row & 0xFFFF | count << 16 | row >> 16 << 24, first_page, second_page


@dataclass
class Planner:
    """The fields are the planners' keyword arguments."""

    ratio: int
    ring_size: int | None = None
    online: bool = False
    slot_offset: int = 0
    req_to_token: torch.Tensor | None = None
    full_to_state: torch.Tensor | None = None
    window_page_size: int = 256

    @property
    def _ring(self):
        return self.ring_size or window_of(self.ratio)

    @property
    def _paged(self):
        return self.req_to_token is not None and self.ratio == 4

    def state_row(self, slot, t):
        if not self._paged:
            return slot * self._ring + t % self._ring
        place = int(self.full_to_state[self.req_to_token[slot, t]])
        return place // self.window_page_size * self._ring + place % self._ring

    def pages(self, slot, t):
        return [self.state_row(slot, max(position, 0)) // self.ratio for position in (t - self.ratio, t)]

    def decode(self, seq_lens, slots):
        def record(length, slot):
            if length <= 0 or slot < 0:
                return DECODE_PADDING
            if self.online:
                return length, slot + self.slot_offset, slot + self.slot_offset, -1
            return length, self.state_row(slot, length - 1), *self.pages(slot, length - 1)

        return [record(length, slot) for length, slot in zip(seq_lens, slots, strict=True)]

    def prefill(self, seq_lens, new_lens, slots, drafts=0):
        """Events and writes."""
        events, writes = [], []
        window = window_of(self.ratio)
        undo = self._ring - window + 2 if self._ring > window else 0
        for row, request, j, t in new_tokens(seq_lens, new_lens, slots):
            length, slot, closes = seq_lens[request], slots[request], (t + 1) % self.ratio == 0
            if self.online:
                offsets = j + 1 if drafts and not closes else 1
                record = event(t + 1, row, min(j, t % 128) + 1, slot + offsets * self.slot_offset, slot)
                if closes:
                    events.append(record)
                elif drafts or t == length - 1:
                    writes.append(record)
                continue
            if closes:
                earlier = max(window - 1 - j, 0)
                events.append(event(t + 1, row, earlier, *(self.pages(slot, t) if earlier else (-1, request))))
            page_tail = self._paged and t % self.window_page_size >= self.window_page_size - 4
            if page_tail or t >= min(first_needed(length, self.ratio), length - undo):
                writes.append((row, self.state_row(slot, t)))
        return events, writes


def new_tokens(seq_lens, new_lens, slots):
    """Each real token's input row, request, number among the request's new tokens, and position.

    Without `new_lens` the step is a decode, in which padding takes a row too.
    """
    row = 0
    for request, (length, slot) in enumerate(zip(seq_lens, slots, strict=True)):
        count = 1 if new_lens is None else new_lens[request]
        if slot >= 0 and count <= length:
            yield from ((row + j, request, j, length - count + j) for j in range(count))
        row += count


def row_facts(ratio, seq_lens, new_lens, slots, rows, page_table, page_size):
    """int32 `[rows, 4]`: position, entries seen, request and cache location."""
    facts, table = [(0, 0, 0, -1)] * rows, page_table.tolist()
    for row, request, _, t in new_tokens(seq_lens, new_lens, slots):
        page, entry = divmod(t // ratio, page_size)
        location = table[request][page] * page_size + entry if (t + 1) % ratio == 0 else -1
        facts[row] = (t, (t + 1) // ratio, request, max(location, -1))
    return torch.tensor(facts, dtype=torch.int32).view(rows, 4)
