"""Kernels for compressed sparse attention, on NVIDIA GPUs and CPUs."""

from importlib.metadata import version

from csakit import integrations
from csakit.layer.attention import AttentionLayer
from csakit.layer.cache import PagedCache
from csakit.layer.checkpoint import load_layer
from csakit.layer.compressor import Compressor
from csakit.layer.config import MODELS, ModelConfig, Rotary
from csakit.layer.ledger import CacheFullError
from csakit.layer.rotary import rotary_table
from csakit.layer.step import Step
from csakit.ops.attend import Entries, sparse_attention
from csakit.ops.compress import Branch, compress
from csakit.ops.formats import new_cache, new_state, page_bytes
from csakit.ops.library import backend, backends, workspace, workspace_bytes
from csakit.ops.moe import Routes, hash_route, mask_routes, prepare_dispatch, swiglu
from csakit.ops.plan import Plan, accept_drafts, plan_decode, plan_prefill
from csakit.ops.select import Queries, index_scores, index_topk, prepare_queries, topk
from csakit.ops.step import StepAttention, decode_step
from csakit.ops.token import copy_entries, load_entries, norm_rope, rope, store_entries

__version__ = version("csakit")

__all__ = [
    "MODELS",
    "AttentionLayer",
    "Branch",
    "CacheFullError",
    "Compressor",
    "Entries",
    "ModelConfig",
    "PagedCache",
    "Plan",
    "Queries",
    "Rotary",
    "Routes",
    "Step",
    "StepAttention",
    "accept_drafts",
    "backend",
    "backends",
    "compress",
    "copy_entries",
    "decode_step",
    "hash_route",
    "index_scores",
    "index_topk",
    "integrations",
    "load_entries",
    "load_layer",
    "mask_routes",
    "new_cache",
    "new_state",
    "norm_rope",
    "page_bytes",
    "plan_decode",
    "plan_prefill",
    "prepare_dispatch",
    "prepare_queries",
    "rope",
    "rotary_table",
    "sparse_attention",
    "store_entries",
    "swiglu",
    "topk",
    "workspace",
    "workspace_bytes",
]
