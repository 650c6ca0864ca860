"""`csakit run`."""

import json
import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import Progress
from rich.text import Text
from safetensors import SafetensorError
from safetensors.torch import save_file

from csakit.cli.check import Check
from csakit.cli.devices import DeviceOption, choose_device, describe
from csakit.cli.hidden import Hidden, SeededHidden, StoredHidden
from csakit.cli.job import Job
from csakit.cli.output import console, replacing, require_writable
from csakit.layer.checkpoint import load_selector
from csakit.layer.codes import read_pages
from csakit.layer.config import MODELS, ModelConfig
from csakit.layer.files import tensor_files
from csakit.layer.selector import RATIO, Selector
from csakit.ops.formats import Format
from csakit.ops.library import backend

_DEFAULT_CONTEXT = {"cpu": 8192, "cuda": 131072}


class Model(StrEnum):
    flash = "flash"
    pro = "pro"


class Keys(StrEnum):
    fp8 = "fp8"
    bf16 = "bf16"
    fp4 = "fp4"


def run(
    model: Annotated[Model | None, typer.Option(help="The shapes of seeded weights. [default: flash]")] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="Tokens in each request. [default: 8192 on a CPU, 131072 on a GPU]")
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
        int | None, typer.Option("--layer", min=0, help="The checkpoint's ratio-4 layer, counted from 0.")
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", metavar="FILE", help="A safetensors file with hidden_states, in place of seeded ones."),
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="A safetensors file to write the picks to.")
    ] = None,
    with_entries: Annotated[
        bool, typer.Option("--entries", help="Add the values in both caches to the output.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Prefill a ratio-4 layer in chunks, decode, and check sampled tokens against a plain reference."""
    if (checkpoint is None) != (layer_number is None):
        raise ValueError("--checkpoint and --layer go together: give both or neither")
    if with_entries and output_file is None:
        raise ValueError("--entries needs --output")
    device = choose_device(device_name)
    if output_file is not None:
        _require_free(output_file, input_file, checkpoint)

    format: Format = keys.value
    config = MODELS[model.value] if model else None
    if checkpoint is None or layer_number is None:
        layer = Selector.seeded(config or MODELS["flash"], format, device)
        weights = f"V4-{(model or Model.flash).value.title()} shapes, seeded weights"
    else:
        layer = load_selector(checkpoint, layer_number, keys=format, device=device, defaults=config)
        weights = f"layer {layer_number} of {checkpoint}"
    hidden = _hidden(layer.config, input_file, batch, context, device)

    job = Job(layer, hidden, decode, chunk, keeps_picks=output_file is not None)
    report = {"weights": weights, **_perform(job)}
    written = output_file is not None and report["verified"]
    if output_file is not None and written:
        _write(job, output_file, with_entries)
    report["output"] = str(output_file) if written else None
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    raise typer.Exit(0 if report["verified"] else 1)


def _require_free(output: Path, input_file: Path | None, checkpoint: Path | None) -> None:
    require_writable(output)
    if not output.exists():
        return
    sources = [] if input_file is None else [input_file]
    if checkpoint is not None:
        sources += [*{file for name, file in tensor_files(checkpoint) if "layers." in name}, *checkpoint.glob("*.json")]
    for source in sources:
        if source.exists() and source.samefile(output):
            raise ValueError(f"--output {output} would overwrite {source}, which is an input")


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


def _perform(job: Job) -> dict[str, Any]:
    check, terminal = Check(job), console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as progress:
        task = progress.add_task("prefill", total=job.hidden.tokens)
        for step in job.steps():
            check.observe(step)
            phase = "prefill" if job.requests.length < job.prompt else "decode"
            progress.update(task, completed=job.requests.length, description=phase)
        progress.update(task, description="check")
        findings = check.findings()
    config = job.layer.config
    return {
        "verified": all(finding.passed for finding in findings.values()),
        "backend": backend(job.device),
        "device": str(job.device),
        "device_name": describe(job.device),
        "hidden_size": config.hidden_size,
        "index_heads": config.index_heads,
        "k": config.k,
        "keys": job.layer.indexer.compressor.format,
        "batch": job.hidden.batch,
        "context": job.hidden.tokens,
        "prefill_tokens": job.prefill.tokens,
        "prefill_tokens_per_second": job.prefill.rate,
        "decode_tokens": job.decode.tokens,
        "decode_tokens_per_second": job.decode.rate,
        "cache_bytes": job.requests.entries.nbytes + job.requests.keys.nbytes,
        "sampled_tokens": len(check.samples),
        "checks": {
            name: {"passed": passed, "error": error if math.isfinite(error) else None}
            for name, (passed, error) in findings.items()
        },
    }


def _write(job: Job, path: Path, with_entries: bool) -> None:
    tensors, requests = {"indices": job.picks}, job.requests
    if with_entries:
        for name, compressor, cache in (
            ("entries", job.layer.compressor, requests.entries),
            ("keys", job.layer.indexer.compressor, requests.keys),
        ):
            rows = [read_pages(compressor, cache[pages])[: requests.length // RATIO] for pages in requests.page_table]
            tensors[name] = torch.stack([each.cpu() for each in rows])
    try:
        with replacing(path) as draft:
            save_file({name: each if job.hidden.batched else each[0] for name, each in tensors.items()}, draft)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot write {path}: {error}") from error


def _show(report: dict[str, Any]) -> None:
    out = console()

    def line(label: str, text: str, style: str = "") -> None:
        out.print(Text.assemble((f"{label:<9}", "bold"), (text, style)))

    line("Layer", "{weights}: hidden size {hidden_size}, {index_heads} index heads, k = {k}".format(**report))
    line("Path", "{backend} on {device} ({device_name})".format(**report))
    line("Context", "{batch:,} x {context:,} tokens".format(**report))
    for phase in ("prefill", "decode"):
        if tokens := report[f"{phase}_tokens"]:
            line(phase.title(), f"{tokens:,} tokens at {report[f'{phase}_tokens_per_second']:,.0f} tokens/s")
    line("Cache", f"{report['cache_bytes'] / 2**20:,.2f} MiB, with fp8 entries and {report['keys']} keys")
    verdict, style = ("passed", "green") if report["verified"] else ("FAILED", "red")
    line("Check", f"{verdict} on {report['sampled_tokens']} sampled tokens", style)
    for name, finding in report["checks"].items():
        error = "not finite" if finding["error"] is None else f"{finding['error']:.2%}"
        measure = f"{error} differ from the reference's" if name == "picks" else f"error {error}"
        line("", f"{name:<13}{'ok' if finding['passed'] else 'WRONG':<7}{measure}", "" if finding["passed"] else "red")
    if report["output"]:
        line("Output", report["output"])
