"""Any sequence of a cache's methods, against a model that knows only lengths and which pages are shared."""

from dataclasses import dataclass, field, replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import csakit
from tests.layer.cases import random_hidden
from tests.layer.server import Server

PAGE = 256
picks = st.integers(0, 59)
with_requests = precondition(lambda self: self.model)


@dataclass(frozen=True)
class Request:
    length: int = 0
    settled: int = 0
    pages: list[object] = field(default_factory=list)

    def resized(self, length):
        count = -(-length // PAGE)
        new = [object() for _ in range(len(self.pages), count)]
        return replace(self, length=length, pages=self.pages[:count] + new)


class Traffic(RuleBasedStateMachine):
    """The model foretells every refusal. Each request's outputs must be those of one call on its own tokens."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.device, self.model, self.server = device, {}, None

    @initialize(drafts=st.sampled_from([4, 0, 1, 70]), format=st.sampled_from(["fp8", "bf16", "fp4"]), prompt=picks)
    def start(self, drafts, format, prompt):
        self.limits = {"tokens": 6 * PAGE, "requests": 3, "context": 800, "drafts": drafts}
        self.server = Server(self.device, **self.limits, format=format)
        self.cache = self.server.cache
        self.add()
        self.prefill([230 + prompt])

    @rule()
    def add(self):
        if self._fits(self.model | {None: Request()}, self.cache.add):
            self.model[name := self.cache.add()] = Request()
            self.server.extend({name: 0})

    @with_requests
    @rule(counts=st.lists(st.integers(0, 70) | st.integers(0, 400), min_size=1, max_size=4))
    def prefill(self, counts):
        self._extend(dict(zip(reversed(self.model), counts, strict=False)), self.server.extend)

    @with_requests
    @rule(steps=st.integers(1, 5))
    def decode(self, steps):
        for _ in range(steps):
            self._extend(dict.fromkeys(self.model, 1), self.server.extend)

    @with_requests
    @rule(first=picks, accepted=picks)
    def draft(self, first, accepted):
        most = min(self.limits["drafts"], 8) or 1
        step = self.cache.reusable_step(len(self.model) + 1, most)

        def verify_drafts(counts):
            self.cache.extend(counts, into=step)
            self.server.record(counts, self.server.run(random_hidden(step.tokens, self.device), step)[:rows])

        counts = {name: 1 + (first + name) % most for name in self.model}
        rows = sum(counts.values())
        if self._extend(counts, verify_drafts) and self.limits["drafts"]:
            for name, count in counts.items():
                self._roll_back(name, (accepted + name) % (count + 1))

    @with_requests
    @rule(pick=picks, spare=st.integers(-1, 3))
    def roll_back(self, pick, spare):
        name, request = self._chosen(pick)
        count = max(request.length - request.settled - spare, 0)
        if spare >= 0:
            self._roll_back(name, count)
            return
        with pytest.raises(ValueError, match="can roll back"):
            self.cache.rollback(name, count)

    @with_requests
    @rule(pick=picks)
    def reject_drafts_of_nan(self, pick):
        name, _ = self._chosen(pick)
        if self._extend({name: self.limits["drafts"]}, self._feed_nan):
            self._roll_back(name, self.limits["drafts"])

    @precondition(lambda self: len(self.model) < self.limits["requests"])
    @rule()
    def leave_nan_in_a_slot_and_the_free_pages(self):
        name = self.cache.add()
        self._feed_nan({name: min(self._free_tokens(self.model), self.limits["context"])})
        self.cache.free(name)

    @with_requests
    @rule(pick=picks)
    def fork(self, pick):
        name, parent = self._chosen(pick)
        child = replace(parent, pages=parent.pages[: parent.settled // PAGE]).resized(parent.length)
        if self._fits(self.model | {None: child}, lambda: self.cache.fork(name)):
            self.model[self.server.fork(name)] = child

    @with_requests
    @rule(pick=picks)
    def free(self, pick):
        name, _ = self._chosen(pick)
        self.server.free(name)
        del self.model[name]

    @with_requests
    @rule(pick=picks)
    def fill_up(self, pick):
        name, request = self._chosen(pick)
        end = min(len(request.pages) * PAGE + self._free_tokens(self.model), self.limits["context"])
        assert self._extend({name: end - request.length}, self.server.extend)
        assert not self._extend({name: 1}, self.server.extend)

    @rule(limit=st.sampled_from([("tokens", PAGE), ("requests", 1), ("context", 100), ("drafts", 3)]))
    def grow(self, limit):
        name, more = limit
        self.limits[name] += more
        self.cache.grow(**{name: self.limits[name]})

    @invariant()
    def lengths_and_room_are_the_models(self):
        assert {name: self.cache.length(name) for name in self.cache.requests} == {
            name: request.length for name, request in self.model.items()
        }
        assert self.cache.free_tokens == self._free_tokens(self.model)

    def teardown(self):
        if self.server:
            for name in self.cache.requests:
                self.server.free(name)
            assert self.cache.free_tokens == self.limits["tokens"]

    def _feed_nan(self, counts):
        step = self.cache.extend(counts)
        self.server.run(random_hidden(step.tokens, self.device) * torch.nan, step)

    def _chosen(self, pick):
        return list(self.model.items())[pick % len(self.model)]

    def _free_tokens(self, model):
        return self.limits["tokens"] - PAGE * len({page for request in model.values() for page in request.pages})

    def _fits(self, model, call):
        """If the model does not fit the limits, `call` must be refused."""
        longest, limits = max(request.length for request in model.values()), self.limits
        if len(model) <= limits["requests"] and longest <= limits["context"] and self._free_tokens(model) >= 0:
            return True
        with pytest.raises(csakit.CacheFullError):
            call()
        return False

    def _extend(self, counts, extend):
        model = dict(self.model)
        for name, count in counts.items():
            longer = model[name].resized(model[name].length + count)
            model[name] = replace(longer, settled=max(longer.settled, longer.length - self.limits["drafts"]))
        if fits := self._fits(model, lambda: extend(counts)):
            extend(counts)
            self.model = model
        return fits

    def _roll_back(self, name, count):
        self.server.rollback(name, count)
        self.model[name] = self.model[name].resized(self.model[name].length - count)


@pytest.mark.properties
def test_any_traffic(device, pytestconfig):
    options = settings(max_examples=pytestconfig.option.cases, stateful_step_count=30)
    run_state_machine_as_test(lambda: Traffic(device), settings=options)
