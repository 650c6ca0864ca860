"""However requests come and go, each one gets what a single call on its own tokens gives."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import csakit
from tests.core.harness import captured, on_best_paths, sanitized
from tests.layer.cases import SMALL, expect_close, random_hidden, small_layers
from tests.layer.checkpoints import HIDDEN, LAYER, every_kind, write
from tests.layer.server import Server
from tests.reference.compare import expect_same


@pytest.mark.parametrize("format", ["fp8", "bf16", "fp4"])
@pytest.mark.parametrize(
    "cuts",
    [[1] * 9 + [110] + [1] * 20 + [110] + [1] * 12, [3, 65, 66, 127, 2, 129, 64, 191, 1, 257], [513, 1, 1, 1, 7, 300]],
    ids=["steps", "chunks", "long"],
)
def test_any_cut_gives_the_same(device, format, cuts):
    server = Server(device, format=format)
    request = server.cache.add()
    for count in cuts:
        server.extend({request: count})
    server.verify()


@pytest.mark.parametrize("long", [sanitized(130), 700])
def test_ragged_batches(device, long):
    server = Server(device)
    a, b, c = (server.cache.add() for _ in range(3))
    for counts in ({a: long, b: 1, c: 0}, {c: 70, a: 1, b: long}, {b: 1, c: 1, a: 1}, {a: 5, c: 60}, {}, {b: 0}):
        server.extend(counts)
    server.verify()


@pytest.mark.parametrize("drafts", [1, 3, 4, 65])
@pytest.mark.parametrize("with_prompt", [False, True], ids=["alone", "in a long chunk"])
def test_rejected_drafts_leave_no_trace(device, drafts, with_prompt):
    """The drafts end at every offset in a group of four, on both sides of the end of a page and of a group of 128."""
    server = Server(device, drafts=drafts)
    ends = {server.cache.add(): end for end in (255, 256, 257, 258, 255 + drafts, 256 + drafts)}
    if with_prompt:
        server.extend(ends)
    else:
        server.extend({request: end - drafts for request, end in ends.items()})
        server.extend(dict.fromkeys(ends, drafts))
    for request in ends:
        server.rollback(request, drafts)
    server.extend(dict.fromkeys(ends, 1))
    server.extend(dict.fromkeys(ends, drafts + 8))
    server.verify()


def test_a_fork_shares_its_prefix_and_nothing_else(device):
    server = Server(device, 2048, drafts=8)
    cache = server.cache
    server.extend({(parent := cache.add()): 515})
    free = cache.free_tokens
    child = server.fork(parent)
    assert cache.free_tokens == free - 2 * 256  # A rollback can still reach the second page.
    server.rollback(child, 8)
    server.extend({child: 20, parent: 1})
    server.free(parent)
    server.extend({cache.add(): 1200, child: 1})
    server.extend({child: 30})
    server.verify()


def test_a_full_cache_changes_nothing(device):
    server = Server(device, 1024, 3, context=600)
    cache = server.cache
    a, b = cache.add(), cache.add()
    server.extend({a: 500, b: 256})
    for counts, complaint in (
        ({a: 13, b: 1}, "2 more pages of 256 tokens, but 1 of 4"),
        ({b: 1, a: 101}, "context is 600"),
    ):
        with pytest.raises(csakit.CacheFullError, match=complaint):
            cache.extend(counts)
    server.extend({a: 1, b: 1})
    with pytest.raises(csakit.CacheFullError, match="0 of 4 are free"):
        cache.fork(a)
    server.extend({cache.add(): 0})
    with pytest.raises(csakit.CacheFullError, match="3 requests"):
        cache.add()
    server.extend({a: 11, b: 200})
    server.verify()


def test_growing_keeps_the_requests(device):
    server = Server(device, 768, 2)
    cache = server.cache
    a, b = cache.add(), cache.add()
    server.extend({a: 446, b: 3})
    old = cache.reusable_step(1)
    cache.grow(tokens=4096, requests=4, context=2000, drafts=70)
    with pytest.raises(ValueError, match="grew"):
        cache.extend({a: 1}, into=old)
    server.extend({a: 70, b: 1, cache.add(): 900, server.fork(a): 1})
    server.rollback(a, 70)
    server.extend({a: 80, b: 9})
    server.verify()


def test_the_window_does_not_grow_with_the_context():
    (layer,) = small_layers("cpu", [0])
    short, long = (csakit.PagedCache(layer, tokens, 2) for tokens in (256, 1 << 18))
    long_request = long.add()
    layer(random_hidden(5000, "cpu"), long.extend({long_request: 5000}))
    assert long.nbytes == short.nbytes == 2 * 3 * csakit.page_bytes(512)
    assert long.window(layer, long_request).shape == (128, 512)


class Recording(TorchDispatchMode):
    """A CPU's stand-in for a CUDA graph: it repeats the same operators, with the same numbers, on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def replay(self):
        for operator, arguments, options, result in self.calls:
            fresh = operator(*arguments, **options)
            if torch.is_tensor(result) and not operator.is_view:
                result.copy_(fresh)


@pytest.mark.parametrize("tokens", [1, 4], ids=["decode", "drafts"])
def test_a_captured_step_replays_as_requests_grow_and_change(device, tokens):
    server = Server(device, drafts=4)
    cache, results = server.cache, []
    step, hidden = cache.reusable_step(4, tokens), random_hidden(4 * tokens, device)
    server.run(hidden, step)
    if device.type == "cuda":
        replay = captured(lambda: results.append(server.run(hidden, step)))
    else:
        with Recording() as recording:
            results.append(server.run(hidden, step))
        replay = recording.replay

    live = [cache.add() for _ in range(3)]
    server.extend(dict(zip(live, (250, 507, 0), strict=True)))
    for turn in range(14):
        if turn == 8:
            live = [server.fork(live[1]), *live]
        if turn == 11:
            server.free(live.pop(2))
        counts = {request: 1 + (turn + request) % tokens for request in live}
        cache.extend(counts, into=step)
        hidden.copy_(random_hidden(len(hidden), device))
        replay()
        assert results[0].isfinite().all()
        server.record(counts, results[0][: sum(counts.values())])
        server.rollback(live[0], counts[live[0]] // 2)
    server.verify()


def test_a_step_never_waits_for_the_gpu(cuda):
    layers = small_layers(cuda, dtype=torch.bfloat16)
    cache, hidden = csakit.PagedCache(layers, 4096, drafts=2), random_hidden(300, cuda).bfloat16()
    request = cache.add()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for count in (300, 1, 2):
            step = cache.extend({request: count})
            outputs = [layer(hidden[:count], step) for layer in layers]
            cache.rollback(request, 1)
            request = cache.fork(request)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(outputs).isfinite().all()


@on_best_paths
def test_torchs_default_device_does_not_matter(device, tmp_path):
    checkpoint, hidden = write(tmp_path, every_kind()), torch.randn(302, HIDDEN).to(device)

    def serve():
        layers = [csakit.load_layer(checkpoint, number, device=device) for number in (0, LAYER, 3)]
        layers.append(csakit.AttentionLayer.seeded(layers[0].config, device=device))
        cache, results = csakit.PagedCache(layers, 1024, drafts=1), []
        request = cache.add()
        for rows, into in zip(hidden.split([300, 1, 1]), (None, cache.reusable_step(1), None), strict=True):
            step = cache.extend({request: len(rows)}, into)
            results += [layer(rows, step) for layer in layers]
            cache.grow(drafts=1 if len(rows) > 1 else 70)
        request = cache.fork(request)
        return [*results, *(read(layers[1], request) for read in (cache.window, cache.entries, cache.keys))]

    wanted = serve()
    with torch.device("meta"):
        results = serve()
    for pair in zip(results, wanted, strict=True):
        expect_same(*pair, "a result")


def test_layers_and_cache_can_be_copied_together():
    server = Server(torch.device("cpu"))
    with torch.inference_mode():
        server.extend({(request := server.cache.add()): 300})
    twin = copy.deepcopy(server)
    twin.extend({request: 5})
    server.extend({request: 9})
    twin.verify()
    server.verify()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_cast_layer_takes_a_batch_in_any_dtype(device, dtype):
    (layer,), hidden = small_layers(device, [128]), random_hidden(2 * 130, device)
    cache = csakit.PagedCache(layer, 1024, format="bf16")
    wanted = layer(hidden, cache.extend({cache.add(): 130, cache.add(): 130}))
    output = layer.to(dtype)(hidden.view(2, 130, -1).half(), cache.extend({cache.add(): 130, cache.add(): 130}))
    assert output.dtype == torch.float16
    expect_close(output, wanted.view(2, 130, -1), "the output")


def test_misuse_is_refused_and_does_no_harm():
    server = Server(torch.device("cpu"), drafts=2)
    cache, (window_only, layer, _) = server.cache, server.layers
    request, freed = cache.add(), cache.add()
    cache.free(freed)
    server.extend({request: 100})
    old, reusable = cache.extend({}), cache.reusable_step(1, 2)
    step, hidden = cache.extend({request: 3}), random_hidden(3, "cpu")
    for call, error, complaint in (
        (lambda: cache.extend({request: 1, freed: 1}), ValueError, "no request 1"),
        (lambda: cache.extend({request: -1}), ValueError, "rollback"),
        (lambda: cache.extend({request: 1.5}), TypeError, "integer"),
        (lambda: cache.extend({request: 3}, into=reusable), ValueError, "1 requests of 2 new tokens"),
        (lambda: cache.extend({request: 1}, into=step), ValueError, "reusable_step"),
        (lambda: cache.rollback(request, 3), ValueError, "0 to 2 tokens"),
        (lambda: cache.free(freed), ValueError, "no request"),
        (lambda: cache.reusable_step(1, 1000), ValueError, "tokens"),
        (lambda: cache.keys(window_only, request), ValueError, "no indexer keys"),
        (lambda: cache.grow(drafts=-1), ValueError, "drafts"),
        (lambda: layer(hidden[:0], old), ValueError, "out of date"),
        (lambda: layer(hidden[:2], step), ValueError, "3 rows of 64"),
        (lambda: layer(hidden.long(), step), TypeError, "floating"),
        (lambda: layer(hidden.to("meta"), step), ValueError, "meta"),
        (lambda: layer(hidden, step, torch.empty(3, 5, dtype=torch.int32)), ValueError, "k = 5"),
        (lambda: layer(hidden.clone().requires_grad_(), step), RuntimeError, "no gradients"),
        (lambda: window_only(hidden, step, torch.empty(3, 16)), ValueError, "picks"),
        (lambda: copy.deepcopy(layer)(hidden, step), ValueError, "not among"),
        (lambda: csakit.PagedCache([layer, layer], 256), ValueError, "only once"),
        (lambda: csakit.PagedCache(layer, 0), ValueError, "tokens"),
        (lambda: csakit.PagedCache(layer, 256, format="int8"), ValueError, "format"),
        (lambda: csakit.AttentionLayer(SMALL, 8), ValueError, "ratio"),
    ):
        with pytest.raises(error, match=complaint):
            call()
    server.record({request: 3}, server.run(hidden, step))
    with pytest.raises(ValueError, match="already run"):
        layer(hidden, step)
    server.verify()
