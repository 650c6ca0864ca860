"""What a layer does between its dense projections: write the caches, select and attend."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from csakit.layer.step import Step
from csakit.layer.storage import WINDOW_PAGE, Layer
from csakit.ops.attend import Entries, sparse_attention
from csakit.ops.compress import Branch, compress
from csakit.ops.step import StepAttention, decode_step
from csakit.ops.token import store_entries


class Projected(NamedTuple):
    """A step's tokens, as the dense projections leave them."""

    hidden: torch.Tensor | None
    """bf16. None if the compressors bring projected rows."""
    queries: torch.Tensor
    """bf16 `[tokens, heads, 512]`."""
    window_rows: torch.Tensor
    indexer: tuple[torch.Tensor, torch.Tensor] | None
    """At ratio 4, the indexer's `[tokens, heads, 128]` queries and the weights of its heads."""


def attend(
    layer: Layer,
    step: Step,
    projected: Projected,
    branches: Sequence[Branch],
    norm_weight: torch.Tensor,
    sink: torch.Tensor,
    picks: torch.Tensor | None = None,
) -> torch.Tensor:
    """The heads' outputs, turned back to position 0. `branches` follows the storage's compressed pools."""
    storage, staging = step.begin(layer), step.staging
    output = torch.empty_like(projected.queries)
    pages = storage.window.cache if staging is None else staging.load(storage.window.cache)
    calls = partial(_call_operators, layer, step, projected, branches, norm_weight, sink, picks, pages, output)
    calls(step.workspace_for(layer, projected.hidden is not None, calls))
    if staging is not None:
        staging.save(pages, storage.window.cache)
    step.finish(layer)
    return output


def _call_operators(
    layer: Layer,
    step: Step,
    projected: Projected,
    branches: Sequence[Branch],
    norm_weight: torch.Tensor,
    sink: torch.Tensor,
    picks: torch.Tensor | None,
    pages: torch.Tensor,
    output: torch.Tensor,
    workspace: torch.Tensor | None = None,
) -> None:
    storage, config = step.storages[layer], layer.config
    hidden, queries, rows, index = projected
    format, freqs, eps = storage.window.format, storage.freqs, config.eps
    window = Entries(pages, None, step.window_lengths, step.window_table, config.window, format, WINDOW_PAGE)
    if index is not None:
        main, keys = branches
        attention = StepAttention(
            queries=queries,
            rows=rows,
            norm_weight=norm_weight,
            locations=step.window_locations,
            window=window,
            output=output,
            sink=sink,
        )
        decode_step(
            hidden,
            *index,
            step.plans[layer.ratio],
            main,
            keys,
            step.page_table,
            config.k,
            freqs=freqs,
            attention=attention,
            constant_weights=True,
            eps=eps,
            positions_out=picks,
            workspace=workspace,
        )
    else:
        compressed = None
        if layer.ratio:
            plan, (pool,) = step.plans[layer.ratio], storage.compressed
            compress(hidden, plan, branches[0], freqs=freqs, eps=eps, constant_weights=True, workspace=workspace)
            compressed = Entries(pool.cache, None, plan.lengths, step.page_table, 0, format, pool.page_size)
        store_entries(
            rows,
            pages,
            step.window_locations,
            weight=norm_weight,
            eps=eps,
            positions=step.positions,
            freqs=freqs,
            format=format,
            page_size=WINDOW_PAGE,
        )
        sparse_attention(
            queries,
            window,
            compressed,
            sink=sink,
            requests=step.requests,
            normalize=True,
            eps=eps,
            rotate=True,
            unrotate=True,
            positions=step.positions,
            freqs=freqs,
            out=output,
            workspace=workspace,
        )
