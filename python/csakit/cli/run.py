"""`csakit run`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import Progress
from safetensors import SafetensorError
from safetensors.torch import save_file

from csakit.cli.check import Check
from csakit.cli.devices import DeviceOption, choose_device, describe
from csakit.cli.hidden import Hidden, SeededHidden, StoredHidden
from csakit.cli.job import Job
from csakit.cli.output import console, replacing, require_writable
from csakit.cli.plot import PicksPlot, require_plottable
from csakit.cli.report import KINDS, layer_report, rates_of, show
from csakit.layer.attention import AttentionLayer
from csakit.layer.checkpoint import load_layer
from csakit.layer.config import MODELS, RATIOS, SELECTING_RATIO, ModelConfig
from csakit.layer.files import tensor_files
from csakit.ops.library import backend

_DEFAULT_CONTEXT = {"cpu": 2560, "cuda": 131072}


class Model(StrEnum):
    flash = "flash"
    pro = "pro"


class Keys(StrEnum):
    fp8 = "fp8"
    bf16 = "bf16"
    fp4 = "fp4"


def run(
    model: Annotated[Model | None, typer.Option(help="The shapes of seeded weights. [default: flash]")] = None,
    ratio: Annotated[
        int | None,
        typer.Option(
            help="The kind of seeded layer: 4, 128, or 0 for only a window. [default: all three; with --output, 4]"
        ),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="Tokens in each request. [default: 2560 on a CPU, 131072 on a GPU]")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Requests. [default: 1]")] = None,
    device_name: DeviceOption = None,
    keys: Annotated[Keys, typer.Option(help="The format of the indexer's keys and queries.")] = Keys.fp8,
    decode: Annotated[int, typer.Option(min=0, help="How many of the last tokens are decoded; at most half.")] = 32,
    chunk: Annotated[int | None, typer.Option(min=1, help="Tokens of each request in a prefill chunk.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A safetensors checkpoint, in place of seeded weights.")
    ] = None,
    layer_number: Annotated[
        int | None, typer.Option("--layer", min=0, help="The checkpoint's layer, counted from 0.")
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", metavar="FILE", help="A safetensors file with hidden_states, in place of seeded ones."),
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="A safetensors file to write the result and the picks to."),
    ] = None,
    with_entries: Annotated[
        bool, typer.Option("--entries", help="Add the compressed entries and keys to the output.")
    ] = False,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="An image of the entries that each token selected.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Prefill attention layers in chunks, decode, and check sampled tokens against a plain reference."""
    if (checkpoint is None) != (layer_number is None):
        raise ValueError("--checkpoint and --layer go together: give both or neither")
    if with_entries and output_file is None:
        raise ValueError("--entries needs --output")
    if ratio not in (None, *RATIOS):
        raise ValueError(f"--ratio must be 0, 4 or 128, but is {ratio}")
    device = choose_device(device_name)
    _require_free({"--output": output_file, "--plot": plot_file}, input_file, checkpoint)
    if plot_file is not None:
        require_plottable(plot_file)

    config = MODELS[model.value] if model else None
    layers: Iterator[AttentionLayer]
    if checkpoint is None or layer_number is None:
        shapes = config or MODELS["flash"]
        ratios = [ratio] if ratio is not None else [SELECTING_RATIO] if output_file else list(RATIOS)
        layers = (AttentionLayer.seeded(shapes, each, device=device) for each in ratios)
        weights = f"V4-{(model or Model.flash).value.title()} shapes, seeded weights"
    else:
        loaded = load_layer(checkpoint, layer_number, device=device, defaults=config)
        shapes, ratios, layers = loaded.config, [loaded.ratio], iter([loaded])
        weights = f"layer {layer_number} of {checkpoint}"
        if ratio not in (None, loaded.ratio):
            raise ValueError(f"--ratio is {ratio}, but {weights} is {KINDS[loaded.ratio]}")
    if plot_file is not None and SELECTING_RATIO not in ratios:
        raise ValueError(
            f"--plot needs a layer of ratio 4, since only those select, but this one is {KINDS[ratios[0]]}"
        )
    hidden = _hidden(shapes, input_file, batch, context, device)

    plot = None if plot_file is None else PicksPlot(hidden.tokens, shapes.k)
    runs, prefilled, decoded, tensors = [], [], [], {}
    for layer in layers:
        job = Job(layer, hidden, keys.value, decode, chunk, keeps_results=output_file is not None)
        runs.append(_perform(job, plot))
        prefilled.append(job.prefill)
        decoded.append(job.decode)
        tensors = _results(job, with_entries)
    verified = all(each["verified"] for each in runs)
    if verified:
        _write(output_file, tensors, plot_file, plot)
    report = {
        "weights": weights,
        "verified": verified,
        "backend": backend(device),
        "device": str(device),
        "device_name": describe(device),
        **{name: getattr(shapes, name) for name in ("hidden_size", "heads", "index_heads", "k")},
        "keys": keys.value,
        "batch": hidden.batch,
        "context": hidden.tokens,
        **rates_of(prefilled, decoded),
        "cache_bytes": sum(each["cache_bytes"] for each in runs),
        "layers": runs,
        "output": str(output_file) if output_file and verified else None,
        "plot": str(plot_file) if plot_file and verified else None,
    }
    if as_json:
        print(json.dumps(report))
    else:
        show(report)
    raise typer.Exit(0 if verified else 1)


def _require_free(outputs: dict[str, Path | None], input_file: Path | None, checkpoint: Path | None) -> None:
    given = {option: path for option, path in outputs.items() if path is not None}
    if len({path.resolve() for path in given.values()}) < len(given):
        raise ValueError(f"{' and '.join(given)} name the same file")
    for option, output in given.items():
        require_writable(output)
        if not output.exists():
            continue
        sources = [] if input_file is None else [input_file]
        if checkpoint is not None:
            sources += {file for name, file in tensor_files(checkpoint) if "layers." in name}
            sources += checkpoint.glob("*.json")
        for source in sources:
            if source.exists() and source.samefile(output):
                raise ValueError(f"{option} {output} would overwrite {source}, which is an input")


def _hidden(
    config: ModelConfig, input_file: Path | None, batch: int | None, context: int | None, device: torch.device
) -> Hidden:
    hidden: Hidden
    if input_file is None:
        tokens = context or min(_DEFAULT_CONTEXT[device.type], config.max_context)
        hidden = SeededHidden(batch or 1, tokens, config.hidden_size, batched=(batch or 1) > 1)
    else:
        hidden = StoredHidden(input_file, config.hidden_size)
    for option, given, actual in (("--batch", batch, hidden.batch), ("--context", context, hidden.tokens)):
        if given not in (None, actual):
            raise ValueError(f"{option} is {given}, but {input_file} has {actual}")
    if hidden.tokens > config.max_context:
        raise ValueError(f"a context of {hidden.tokens} tokens is past the model's maximum of {config.max_context}")
    return hidden


def _perform(job: Job, plot: PicksPlot | None) -> dict[str, Any]:
    check, terminal, kind = Check(job), console(stderr=True), KINDS[job.layer.ratio]
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as progress:
        task = progress.add_task(f"{kind}: prefill", total=job.hidden.tokens)
        for chunk in job.chunks():
            check.observe(chunk)
            if plot is not None and chunk.picks is not None:
                plot.add(chunk.start, chunk.picks[0])
            done = chunk.start + chunk.hidden.shape[1]
            progress.update(task, completed=done, description=f"{kind}: {'prefill' if done < job.prompt else 'decode'}")
        progress.update(task, description=f"{kind}: check")
        return layer_report(job, check)


def _results(job: Job, with_entries: bool) -> dict[str, torch.Tensor]:
    tensors = dict(job.results)
    if with_entries:
        readers = [("entries", job.cache.entries), ("keys", job.cache.keys)][: len(job.layer.compressors)]
        for name, read in readers:
            tensors[name] = torch.stack([read(job.layer, request).cpu() for request in job.requests])
    return {name: each if job.hidden.batched else each[0] for name, each in tensors.items()}


def _write(
    output_file: Path | None, tensors: dict[str, torch.Tensor], plot_file: Path | None, plot: PicksPlot | None
) -> None:
    """Neither file appears until both are whole."""
    try:
        with ExitStack() as drafts:
            if (path := output_file) is not None:
                save_file(tensors, drafts.enter_context(replacing(path)))
            if plot is not None and (path := plot_file) is not None:
                plot.save(drafts.enter_context(replacing(path)), path.suffix)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot write {path}: {error}") from error
