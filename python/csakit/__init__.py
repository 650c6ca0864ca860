"""Kernels for compressed sparse attention, on NVIDIA GPUs and CPUs."""

from importlib.metadata import version

from csakit.layer.compressor import Compressor
from csakit.layer.rotary import rotary_table
from csakit.ops.compress import Branch, compress
from csakit.ops.formats import new_cache, new_state, page_bytes
from csakit.ops.library import backend, backends, workspace
from csakit.ops.plan import Plan, accept_drafts, plan_decode, plan_prefill
from csakit.ops.select import Queries, index_scores, index_topk, prepare_queries, topk
from csakit.ops.step import decode_step

__version__ = version("csakit")

__all__ = [
    "Branch",
    "Compressor",
    "Plan",
    "Queries",
    "accept_drafts",
    "backend",
    "backends",
    "compress",
    "decode_step",
    "index_scores",
    "index_topk",
    "new_cache",
    "new_state",
    "page_bytes",
    "plan_decode",
    "plan_prefill",
    "prepare_queries",
    "rotary_table",
    "topk",
    "workspace",
]
