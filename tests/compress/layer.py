"""A layer's compressors on a device, with a host model that checks every byte they own after each step."""

from dataclasses import dataclass, field, replace

import torch

import csakit
from tests.compress.branch import Compressor, Config, random_operand
from tests.core.harness import POISON, Guarded, ints, moved, spaced
from tests.reference import compressor, planner
from tests.reference.bounds import Bounds
from tests.reference.compare import expect_same, expect_within
from tests.reference.rows import random_freqs


@dataclass
class Step:
    seq_lens: list[int]
    new_lens: list[int] | None
    inputs: torch.Tensor
    """Hidden states, or the branches' projected rows side by side."""
    tokens: list[tuple[int, int, int, int]]
    """From `planner.new_tokens`."""
    planner: planner.Planner
    drafts: int
    padded: bool
    on_device: dict[str, torch.Tensor]
    pooled: dict[str, Guarded] = field(default_factory=dict)

    def copy_to(self, other):
        """Fills the device tensors of a step that a graph has captured."""
        for name, tensor in self.on_device.items():
            other.on_device[name].copy_(tensor)

    def __str__(self):
        kind = "decode" if self.new_lens is None else f"prefill of {self.new_lens[:16]}"
        return f"{kind} up to {self.seq_lens[:16]}"


class Layer:
    """Requests that have `lengths` tokens already and may gain `room` more. State that they do not need is NaN.

    Two layers made with the same arguments are equal, and so are the inputs that each draws first.
    """

    def __init__(self, device, lengths, room, **options):
        torch.manual_seed(len(lengths))
        self.device, self.lengths = device, list(lengths)
        self.config = config = Config(**options)
        ratio, batch = config.ratio, len(lengths)
        self.slots = torch.randperm(batch + 1)[:batch].tolist()
        # Long contexts run past the end of the table, which keeps it small.
        self.freqs = random_freqs(min(max(lengths) + room, 4096))

        needed = -(-((ints(lengths) + room) // ratio) // config.page_size)
        pages = int(needed.sum()) + 1
        self.page_table = torch.full((batch, int(needed.max()) + 1), -1, dtype=torch.int32)
        self.page_table[torch.arange(self.page_table.shape[1]) < needed[:, None]] = torch.randperm(pages - 1).int()
        self.on_device = moved({"slots": ints(self.slots), "table": self.page_table, "freqs": self.freqs}, device)

        self.planner = planner.Planner(ratio, config.ring_size, config.online)
        rings = batch + 1
        if size := config.window_page_size:
            rings *= -(-(max(lengths) + room) // size)
            tokens, places = ((torch.randperm(rings)[:, None] * size + torch.arange(size)).flatten() for _ in range(2))
            tables = {"req_to_token": tokens.view(batch + 1, -1).int(), "full_to_state": places}
            self.planner = replace(self.planner, window_page_size=size, **tables)
        state_rows = rings * (1 + config.drafts if config.online else config.ring_size or planner.window_of(ratio))

        self.compressors, self.columns = [], 0
        for name in ("main", "index"):
            if getattr(config, name):
                self.compressors.append(Compressor(name, config, self.columns, state_rows, pages, device))
                self.columns = self.compressors[-1].columns.stop
        self._invent_past()

    def _invent_past(self):
        """Gives the state what earlier tokens would have left. `history[b]` holds rows from position `first[b]`."""
        self.first = [planner.first_needed(length, self.config.ratio) for length in self.lengths]
        if self.config.online:
            rows = [slot for slot, length in zip(self.slots, self.lengths, strict=True) if length % 128]
            for part in self.compressors:
                top, total, mean = torch.randn(3, len(rows), part.layout.width)
                part.set_state(rows, torch.cat([top + 2, 1 + 5 * total.abs(), mean], 1))
            return
        spans = [range(first, length) for first, length in zip(self.first, self.lengths, strict=True)]
        past = torch.randn(sum(map(len, spans)), self.columns)
        self.history = list(past.split([len(span) for span in spans]))
        real = torch.tensor([t >= 0 for span in spans for t in span], dtype=torch.bool)
        rows = [self.planner.state_row(self.slots[b], t) for b, span in enumerate(spans) for t in span if t >= 0]
        for part in self.compressors:
            part.set_state(rows, past[real, part.columns])

    def draw(self, rows):
        if self.config.hidden:
            return random_operand((rows, self.config.hidden), self.config.exact, 1.0)
        return torch.randn(rows, self.columns).to(self.config.rows_dtype)

    def begin(self, new_lens=None, *, idle=(), inputs=None, rows=None, drafts=0):
        """A prefill, or a decode of all but the `idle` requests. `rows` pads a prefill. Rows with no owner are NaN."""
        if new_lens is None:
            seq_lens = [0 if b in idle else length + 1 for b, length in enumerate(self.lengths)]
        else:
            seq_lens = [length + new for length, new in zip(self.lengths, new_lens, strict=True)]
        tokens = list(planner.new_tokens(seq_lens, new_lens, self.slots))
        if inputs is None:
            inputs = self.draw(rows or (len(seq_lens) if new_lens is None else len(tokens)))
            inputs[sorted(set(range(len(inputs))) - {token[0] for token in tokens})] = torch.nan
        on_device = {"seq_lens": ints(seq_lens), "new_lens": ints(new_lens or [])}
        on_device = moved(on_device, self.device) | {"inputs": spaced(inputs, self.device, after=self.config.gap)}
        addressing = replace(self.planner, slot_offset=len(self.slots) + 1 if drafts and self.config.online else 0)
        padded = rows is not None or max(seq_lens) > len(self.freqs)
        return Step(seq_lens, new_lens, inputs, tokens, addressing, drafts, padded, on_device)

    def plan(self, step):
        options = moved(vars(step.planner), self.device) | {"page_size": self.config.page_size}
        options.update(seq_lens=step.on_device["seq_lens"], slots=self.on_device["slots"])
        options.update(page_table=self.on_device["table"])
        if step.new_lens is None:
            return csakit.plan_decode(**options)
        tokens = len(step.inputs) if step.padded else None
        return csakit.plan_prefill(new_lens=step.on_device["new_lens"], tokens=tokens, drafts=step.drafts, **options)

    def arguments(self, step):
        """Plans the step, and gives what `compress` and `decode_step` both take."""
        config, inputs, plan = self.config, step.on_device["inputs"], self.plan(step)
        arguments = {"hidden": inputs if config.hidden else None, "plan": plan, "main": None, "index": None}
        for part in self.compressors:
            branch = part.branch if config.hidden else replace(part.branch, rows=inputs[:, part.columns])
            if config.pooled_dtype:
                shape = (len(plan.events), part.layout.width)
                step.pooled[part.name] = Guarded(shape, config.pooled_dtype, self.device, config.gap, POISON)
                branch = replace(branch, pooled=step.pooled[part.name].tensor)
            arguments[part.name] = branch
        options = {name: getattr(config, name) for name in ("eps", "rounding", "batch_invariant", "constant_weights")}
        return arguments | options | {"freqs": self.on_device["freqs"]}

    def run(self, new_lens=None, *, workspace=None, **options):
        __tracebackhide__ = True
        step = self.begin(new_lens, **options)
        csakit.compress(**self.arguments(step), workspace=workspace and workspace.tensor)
        self.finish(step)
        if workspace:
            workspace.expect_clean()

    def finish(self, step, locations=None):
        """Moves past a step that has run. If its projected rows are known exactly, checks all that it left."""
        __tracebackhide__ = True
        if self.config.exact:
            rows = torch.cat([part.project(step.inputs) for part in self.compressors], 1)
            if not self.config.online:
                self._extend_history(step, rows)
            if locations is None:
                geometry = len(rows), self.page_table, self.config.page_size
                locations = planner.row_facts(self.config.ratio, step.seq_lens, step.new_lens, self.slots, *geometry)[
                    :, 3
                ]
            for part in self.compressors:
                self._check(part, step, rows[:, part.columns], locations.long())
        self.lengths = [max(pair) for pair in zip(self.lengths, step.seq_lens, strict=True)]

    def accept(self, drafted, accepted):
        """Takes back the drafts after each request's first `accepted`."""
        self.lengths = [n - made + kept for n, made, kept in zip(self.lengths, drafted, accepted, strict=True)]
        for part in self.compressors if self.config.online else []:
            slots, counts = self.on_device["slots"], ints(accepted).to(self.device)
            csakit.accept_drafts(part.state.tensor, slots, counts, len(self.slots) + 1)
            part.remember()

    def contents(self):
        """Host copies of every state and cache, by name."""
        buffers = {
            f"{part.name} {kind}": getattr(part, kind) for part in self.compressors for kind in ("state", "cache")
        }
        return {name: buffer.read(name) for name, buffer in buffers.items()}

    def expect_same_as(self, other, what):
        __tracebackhide__ = True
        wanted = other.contents()
        for name, got in self.contents().items():
            expect_same(got, wanted[name], f"{name}, {what}")

    def _extend_history(self, step, rows):
        for row, b, j, t in step.tokens:
            if j == 0:
                new = rows[row : row + step.seq_lens[b] - t]
                self.history[b] = torch.cat([self.history[b][: t - self.first[b]], new])

    def _check(self, part, step, rows, locations):
        __tracebackhide__ = True
        config, what = self.config, f"{part.name}, {step}"
        state = part.state.read(f"the state of {what}").flatten(0, 1)
        self._check_state(part, step, rows, state, what)
        closing = [token for token in step.tokens if (token[3] + 1) % config.ratio == 0]
        last_rows, positions = (ints([token[i] for token in closing], torch.int64) for i in (0, 3))
        what += f", closing at rows {last_rows[:16].tolist()}"
        pooled = self._pool(part, rows, closing, positions) if closing else None

        if config.pooled_dtype:
            got = step.pooled[part.name].read(f"the pooled rows of {what}")
            events = last_rows if step.new_lens is None else torch.arange(len(closing))
            if closing:
                expect_within(got[events], pooled.rounded(got.dtype), f"{what}: pooled [entry, channel]")
            untouched = got.view(torch.uint8).index_fill(0, events, POISON)
            expect_same(untouched, torch.full_like(untouched, POISON), f"{what}: pooled rows of no event [row, byte]")

        cache = part.cache.read(f"the cache of {what}")
        locations = locations[last_rows]
        stored = (locations >= 0) & (locations < len(cache) * config.page_size) & config.stores
        if stored.any():
            options = config.eps, self.freqs, positions + 1 - config.ratio, config.rounding, config.hadamard
            wanted = compressor.entries(pooled, part.norm_weight, *options).through(lambda end: end[stored])
            places = part.layout.places(locations[stored])
            part.layout.expect_coded(cache[places], wanted, what)
            part.cache_before[places] = cache[places]
        expect_same(cache, part.cache_before, f"{what}: cache bytes of no new entry [page, byte]")
        part.state_before = state

    def _pool(self, part, rows, closing, positions):
        if self.config.online:
            means = [self._piece(part, rows, token).mean for token in closing]
            return Bounds(*map(torch.stack, zip(*means, strict=True)))
        window = planner.window_of(self.config.ratio)
        windows = [self.history[b][: t + 1 - self.first[b]][-window:, part.columns] for _, b, _, t in closing]
        return part.pool_windows(torch.stack(windows), positions)

    def _piece(self, part, rows, token):
        row, b, j, t = token
        return part.pool_piece(rows[row - min(j, t % 128) : row + 1], t, self.slots[b])

    def _check_state(self, part, step, rows, state, what):
        __tracebackhide__ = True
        wanted = part.state_before.clone()
        if self.config.online:
            for token in step.tokens:
                _, b, j, t = token
                if (t + 1) % 128 and (step.drafts or t + 1 == step.seq_lens[b]):
                    row = self.slots[b] + (j + 1) * step.planner.slot_offset
                    part.expect_triple(state[row], self._piece(part, rows, token), f"{what}: request {b} at {t}")
                    wanted[row] = state[row]
        else:
            if step.new_lens is None:
                writes = [(row, step.planner.state_row(self.slots[b], t)) for row, b, _, t in step.tokens]
            else:
                _, writes = step.planner.prefill(step.seq_lens, step.new_lens, self.slots)
            wanted[[slot for _, slot in writes]] = rows[[row for row, _ in writes]].to(wanted.dtype)
            what += f", writing (input row, state row) {writes[:8]}"
        expect_same(state, wanted, f"{what}: state [state row, column]")
