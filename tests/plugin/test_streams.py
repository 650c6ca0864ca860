"""The compressor's seam as a server's graphs run it. SGLang's objects are stand-ins, so a GPU host needs no SGLang."""

from types import SimpleNamespace as Bag

import pytest
import torch

from csakit.integrations.sglang.compressor import forward_compressor
from csakit.layer.scratch import Scratch
from tests.compress.layer import Layer
from tests.core.harness import captured
from tests.plugin.steps import as_turns, describe


def _module(layer, part):
    state = Bag(online=False, kv_score_buffer=Bag(kv_score=part.state.tensor.flatten(0, 1)))
    return Bag(
        ratio=4,
        head_dim=part.layout.width,
        is_in_indexer=part.name == "index",
        wkv_gate=Bag(weight=part.weight.to(layer.device)),
        ape=part.ape.to(layer.device),
        norm=Bag(weight=part.branch.norm_weight, variance_epsilon=layer.config.eps),
        freqs_cis=as_turns(layer.on_device["freqs"]),
        get_state_pool=lambda backend: state,
    )


def _backend(layer, plan, locations):
    main, index = (part.cache.tensor for part in layer.compressors)
    pool = Bag(
        _unified_kv=False,
        uniform_fp8=False,
        layer_mapping=[Bag(compress_kv_pool=None)],
        get_extra_key_layout=lambda _: Bag(value="v4"),
        get_extra_key_buffer=lambda _: main,
        get_extra_key_page_size=lambda _: layer.config.page_size,
        get_index_k_with_scale_buffer=lambda _: index,
        get_index_k_page_size=lambda _: layer.config.page_size,
    )
    return Bag(
        token_to_kv_pool=pool,
        enable_deepseek_v4_fp4_indexer=False,
        _get_paged_compress_metadata=lambda _: plan,
        _get_out_loc=lambda _: locations,
    )


class Pair:
    """Both compressors of a layer, on inputs that stay in place from step to step."""

    def __init__(self, device, requests, new_lens=None):
        self.layer = Layer(device, range(5, 5 + requests), 1024, hidden=512, norm_dtype=torch.float32)
        self.new_lens, self.rows = new_lens, new_lens and sum(new_lens)
        self.modules = [_module(self.layer, part) for part in self.layer.compressors]
        self.x, locations, *records = self.inputs = [tensor.to(device) for tensor in self._draw()]
        plan = Bag(is_decode=new_lens is None, plan_d=records[0], plan_c=records[0], plan_w=records[-1])
        self.backend = _backend(self.layer, plan, locations)

    def _draw(self):
        self.step = self.layer.begin(self.new_lens, rows=self.rows)
        found = describe(self.layer, self.step)
        return self.step.inputs.clone(), found.locations, *found.records

    def run(self, number):
        batch = Bag(forward_mode=Bag(is_idle=lambda: False), attn_cp_metadata=None)
        forward_compressor(self.backend, self.x, batch, 0, self.modules[number])

    def check_and_advance(self):
        self.layer.finish(self.step)
        for tensor, drawn in zip(self.inputs, self._draw(), strict=True):
            tensor.copy_(drawn)

    def workspaces(self):
        kept = (value.largest for value in vars(self.backend).values() if isinstance(value, Scratch))
        return {workspace.data_ptr() for largest in kept for workspace in largest.values()}


@pytest.mark.parametrize("new_lens", [None, [250, 6], [250, 7]], ids=["decode", "256 rows", "257 rows"])
def test_a_gpu_keeps_a_workspace_for_each_compressor_of_small_calls(device, new_lens):
    pair = Pair(device, 2, new_lens)
    for _ in range(2):
        pair.run(0)
        pair.run(1)
        pair.check_and_advance()
    assert len(pair.workspaces()) == (2 if device.type == "cuda" and len(pair.x) <= 256 else 0)


@pytest.mark.parametrize("warm", [True, False])
def test_both_compressors_replay_on_two_streams(cuda, warm):
    pair, side = Pair(cuda, 9), torch.cuda.Stream()

    def both():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            pair.run(0)
        pair.run(1)
        torch.cuda.current_stream().wait_stream(side)

    both()
    pair.check_and_advance()
    if not warm:
        del pair.backend._csakit_main_scratch, pair.backend._csakit_index_scratch
    replay = captured(both)
    assert len(pair.workspaces()) == 2 * warm
    for _ in range(5):
        replay()
        pair.check_and_advance()
