"""As much of an SGLang server as runs on a CPU. Only a test's own process imports this.

The loader, the cache pools, the compressor and indexer modules, the batch, the indexer's metadata and the backend's two
mixins are SGLang's own. The rest of the backend and its metadata are stand-ins, and so are DeepGEMM and
FlashMLA.
"""

import functools
import logging
import os
import pkgutil
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from sglang.kernels.ops.attention.dsv4 import CompressorDecodePlan, CompressorPrefillPlan
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout as KVLayout
from sglang.srt.configs.deepseek_v4 import DeepSeekV4Config
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsv4.compressor import Compressor
from sglang.srt.layers.attention.dsv4.compressor_v2 import CompressorBackendMixin
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer, C4IndexerBackendMixin
from sglang.srt.layers.attention.dsv4.metadata import PagedIndexerMetadata
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from torch.utils._python_dispatch import TorchDispatchMode

from csakit.integrations import sglang as plugin
from csakit.integrations.sglang.hooks import HOOKS
from tests.compress.layer import Layer
from tests.plugin.steps import as_turns, describe
from tests.reference.cache import Layout
from tests.select.cases import random_entries

HIDDEN, Q_RANK, TOPK = 64, 32, 512
TARGETS = {hook.name: hook.target for hook in HOOKS}


def _install(name, *functions):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({function.__name__: function for function in functions})


def uninstall(name):
    sys.modules[name] = None


# The parameters of sgl-deep-gemm 0.1.3, to which tests/peers holds the hooks.
def fp8_paged_mqa_logits(
    q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits=False, indices=None
):
    raise NotImplementedError


def fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits=False, max_seqlen_k=0):
    raise NotImplementedError


_install("deep_gemm", fp8_paged_mqa_logits, fp8_mqa_logits)
# SGLang's own wrappers are what is hooked, and they call this mock.
flash_mla = sys.modules["flash_mla"] = mock.Mock()
sys.modules["flash_mla.flash_mla_interface"] = SimpleNamespace(FlashMLASchedMeta=SimpleNamespace)


def unhook(*names):
    """Before `load`: leaves these functions to SGLang."""
    plugin.HOOKS = [hook for hook in HOOKS if hook.name not in names]


def load(switch):
    """Runs SGLang's loader, and returns the warnings and errors that it and the plugin logged."""
    os.environ["CSAKIT_SGLANG"] = switch
    handler = mock.Mock(level=logging.WARNING)
    with mock.patch.object(logging.root, "handlers", [handler]):
        load_plugins()
    return [call.args[0].getMessage() for call in handler.handle.call_args_list]


def named(name):
    """What SGLang's name for a function now refers to."""
    return pkgutil.resolve_name(TARGETS[name])


def replace(name, function):
    owner, _, attribute = TARGETS[name].rpartition(".")
    setattr(pkgutil.resolve_name(owner), attribute, function)


def stub_stock(name):
    """Before `load`: puts a mock in the place of a stock function, most of which need a GPU."""
    stock = mock.Mock()
    replace(name, functools.wraps(named(name))(lambda *args, **kwargs: stock(*args, **kwargs)))
    return stock


@contextmanager
def csakit_calls():
    """The names of the csakit operators that run in the block."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "csakit":
                names.append(operator.name().partition("::")[2])
            return operator(*args, **(kwargs or {}))

    with Recorder():
        yield names


class Backend(C4IndexerBackendMixin, CompressorBackendMixin):
    hisparse_coordinator = None


class Attention:
    """One attention layer of a server, on the weights, state and caches of a `Layer`, which checks them."""

    def __init__(self, ratio=4, lengths=(2203, 3, 38), *, index="fp8", state_dtype=torch.float32, pool=(), **arguments):
        """`pool` has options for the cache pool, and `arguments` are the server's."""
        get_context().override_server_args(enable_deepseek_v4_fp4_indexer=index == "fp4", **arguments).install()
        # Spares the metadata its DeepGEMM schedule.
        envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.set(True)
        self.ratio, self.backend = ratio, Backend()
        self.backend.enable_deepseek_v4_fp4_indexer = index == "fp4"
        self.backend.token_to_kv_pool = self.pool = _pool(ratio, state_dtype, dict(pool))
        self.layer = Layer(
            torch.device("cpu"),
            lengths,
            room=320,
            ratio=ratio,
            index=(index, 128) if ratio == 4 else None,
            hidden=HIDDEN,
            state_dtype=state_dtype,
            norm_dtype=torch.float32,
            ring_size=4 * ratio,
            window_page_size=256 if ratio == 4 else None,
            page_size=256 // ratio,
            eps=1e-3,
        )
        config = SimpleNamespace(**vars(DeepSeekV4Config))
        config.hidden_size, config.q_lora_rank, config.rms_norm_eps = HIDDEN, Q_RANK, self.layer.config.eps
        turns = as_turns(self.layer.freqs)
        self.compressor = Compressor(config, 0, False, turns, ratio, 512)
        self._adopt(self.layer.compressors[0], self.compressor, self.pool.layer_mapping[0].compress_kv_pool.kv_buffer)
        if ratio == 4:
            self.indexer, part = C4Indexer(config, 0, turns), self.layer.compressors[1]
            self.indexer.wq_b.weight.data.normal_()
            self.indexer.weights_proj.weight.data.normal_()
            keys = random_entries(len(part.cache.tensor) * 64, index)
            part.cache.tensor.copy_(Layout(index, 128).pages_of(keys))
            part.remember()
            self._adopt(part, self.indexer.compressor, self.pool._indexer_pool(4).index_k_with_scale_buffer)

    def _adopt(self, part, module, caches):
        module.wkv_gate.weight.data.copy_(part.weight)
        module.load_ape_weight(module.ape, part.branch.ape)
        module.norm.weight.data.copy_(part.norm_weight)
        state = module.get_state_pool(self.backend).kv_score_buffer
        if caches[0].shape[1] != part.cache.tensor.shape[1] or state.shape[1] != part.state.tensor.shape[2]:
            return  # A layout that csakit does not serve. `Layer` would see that its own buffers were not written.
        caches[0], state.kv_score = part.cache.tensor, part.state.tensor.flatten(0, 1)

    def begin(self, mode="DECODE", new_lens=None, **options):
        """Sets up a step's batch and metadata. `options` are those of `Layer.begin`."""
        self.step = self.layer.begin(new_lens, **options)
        self.described = found = describe(self.layer, self.step)
        self.x = self.step.inputs
        self.q_lora = torch.randn(len(self.x), Q_RANK).bfloat16()
        self.batch = ForwardBatch(ForwardMode[mode], len(self.step.seq_lens), *[None] * 5)
        plan = (CompressorDecodePlan if new_lens is None else CompressorPrefillPlan)(self.ratio, *found.records)
        picks = torch.full((len(self.x), TOPK), -7, dtype=torch.int32)
        self.core = SimpleNamespace(
            positions=found.positions,
            c4_sparse_page_indices=picks,
            c4_sparse_raw_indices=picks.clone() if mode == "EXTEND" else None,
            **{f"c{self.ratio}_out_loc": found.locations},
        )
        self.backend.forward_metadata = SimpleNamespace(
            core_metadata=self.core,
            indexer_metadata=PagedIndexerMetadata(256, 64, found.page_table, found.lengths, use_topk_v2=False),
            **{f"c{self.ratio}_compress_metadata": plan},
        )

    def call(self, seam, **options):
        """Calls a seam the way that SGLang's model does."""
        if seam == "forward_c4_indexer":
            return self.indexer(self.x, self.q_lora, self.batch, self.backend, **options)
        if seam == "forward_core_compressor":
            return self.backend.forward_core_compressor(self.x, self.batch, 0, self.compressor)
        arguments = {"x": self.x, "forward_batch": self.batch, "layer_id": 0, "compressor": self.indexer.compressor}
        return self.backend.forward_indexer_compressor(**arguments)


def _pool(ratio, state_dtype, options):
    sizes = {"swa_size": 256, "c4_size": 64, "c128_size": 2, "c4_state_pool_size": 8, "c128_state_pool_size": 0}
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=1,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=state_dtype,
        c128_state_dtype=state_dtype,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=1,
        device="cpu",
        enable_memory_saver=False,
        compression_ratios=[ratio],
        **sizes,
        **options,
    )
