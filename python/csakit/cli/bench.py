"""`csakit bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from csakit.bench import chart
from csakit.bench.limits import rates_of
from csakit.bench.measure import Result, installed_peers, measure
from csakit.bench.rows import ROWS, matching
from csakit.bench.sweep import sweep
from csakit.bench.timing import Timing
from csakit.cli.devices import DeviceOption, choose_device, describe
from csakit.cli.output import console, replacing, require_writable
from csakit.cli.plot import require_plottable
from csakit.ops.library import backend

_MANNERS = {Timing.GRAPH: " in a graph", Timing.EAGER: ", called eagerly", Timing.HOST: ", on the host alone"}


def bench(
    patterns: Annotated[
        list[str] | None, typer.Argument(help="Row names or glob patterns, such as 'index/*'. By default, all rows.")
    ] = None,
    device_name: DeviceOption = None,
    seed: Annotated[
        int | None, typer.Option("--sweep", metavar="SEED", help="Draw rows of fresh shapes, in place of the table.")
    ] = None,
    timing: Annotated[
        Timing, typer.Option(help="On a GPU: a graph's replay, eager calls, or only their time on the host.")
    ] = Timing.GRAPH,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the results, as a list of objects.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw each row's speed beside its peer.")
    ] = None,
    with_peers: Annotated[bool, typer.Option("--peers/--no-peers", help="Time the installed peers too.")] = True,
    compiled: Annotated[
        bool, typer.Option("--compiled", help="On a CPU, also time PyTorch under torch.compile, which takes a while.")
    ] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Print the names of the rows, and stop.")] = False,
) -> None:
    """Time the operators, beside the device's limit and each installed peer."""
    patterns = patterns or []
    rows = matching(patterns, ROWS if seed is None else sweep(seed))
    if list_only:
        print(*(row.name for row in rows), sep="\n")
        return
    device = choose_device(device_name)
    if json_file is not None:
        require_writable(json_file)
    peers = installed_peers(device) if with_peers else []
    if compiled:
        if device.type != "cpu":
            raise ValueError("--compiled is a peer for CPUs: give --device cpu")
        peers.append("compiled")
    if plot is not None:
        require_plottable(plot)
        require_writable(plot)
        if not peers:
            raise ValueError("--plot compares with a peer, but none is being timed")
    rates, out, width = rates_of(device), console(), max(len(row.name) for row in rows)
    manner = _MANNERS[timing] if device.type == "cuda" else ""
    out.print(f"{describe(device)}, path {backend(device)}. Microseconds per call{manner}.", style="bold")
    out.print(
        f"Limit: {rates.bytes / 1e9:.0f} GB/s, and {rates.bf16_flops / 1e12:.4g} TFLOP/s in bf16 or "
        f"{rates.fp8_flops / 1e12:.4g} in FP8.{' No peer is installed.' * (with_peers and not peers)}"
    )
    peer_columns = "".join(f"{peer:>11}{'speed-up':>10}" for peer in peers)
    out.print(f"\n{'row':<{width}}{'csakit':>11}{'limit':>11}{'of limit':>10}{peer_columns}", style="bold")

    results: list[Result] = []
    failed = False
    _save(results, json_file)
    for row in rows:
        if device.type == "cpu" and row.heavy and row.name not in patterns:
            out.print(f"{row.name:<{width}}  skipped: slow on a CPU; give its full name to run it", style="dim")
            continue
        try:
            results.append(measure(row, device, rates, peers, timing))
        except (RuntimeError, ValueError) as error:
            failed = True
            out.print(f"{row.name:<{width}}  failed: {_shortened(str(error))}", style="red")
            continue
        out.print(_line(results[-1], width, peers))
        # After every row, so that a run that is cut short keeps what it measured.
        _save(results, json_file)
    if plot is not None:
        with replacing(plot) as draft:
            chart.draw(results, describe(device), draft, plot.suffix)
    raise typer.Exit(int(failed))


def _line(result: Result, width: int, peers: list[str]) -> Text:
    line = Text(f"{result.name:<{width}}{result.us:>11.2f}{result.limit_us:>11.1f}{result.limit_us / result.us:>10.0%}")
    for peer in peers:
        if peer in result.peer_us:
            speed_up = result.peer_us[peer] / result.us
            line.append(f"{result.peer_us[peer]:>11.2f}")
            line.append(f"{speed_up:>9.2f}x", "green" if speed_up >= 1 else "red")
        elif peer in result.peer_errors:
            line.append(f"{'failed':>11}  {_shortened(result.peer_errors[peer])}", "yellow")
        else:
            line.append(f"{'-':>11}{'-':>10}")
    return line


def _shortened(message: str) -> str:
    return " ".join(message.split())[:200]


def _save(results: list[Result], path: Path | None) -> None:
    if path is not None:
        with replacing(path) as draft:
            draft.write_text(json.dumps([asdict(result) for result in results], indent=2) + "\n")
