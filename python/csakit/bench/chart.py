"""Draws every row's speed beside its peer."""

from collections.abc import Sequence
from pathlib import Path

from csakit.bench.measure import Result

_COLUMNS = 3


def draw(results: Sequence[Result], title: str, path: Path, suffix: str) -> None:
    """A bar for each row that has a peer: the fastest peer's time over csakit's, on a log scale from 1."""
    from matplotlib.figure import Figure

    speed_ups = {result.name: min(result.peer_us.values()) / result.us for result in results if result.peer_us}
    names, height = list(speed_ups), max(-(-len(speed_ups) // _COLUMNS), 1)
    figure = Figure(figsize=(5 * _COLUMNS, 1.2 + 0.17 * height), dpi=90, layout="constrained")
    figure.suptitle(f"Times as fast as the peer: {title}")
    for column, axes in enumerate(figure.subplots(1, _COLUMNS, sharex=True)):
        shown = names[column * height : (column + 1) * height]
        ratios = [speed_ups[name] for name in shown]
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
        bars = axes.barh(shown, [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], fontsize=7, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlim=(min([0.8, *speed_ups.values()]) / 1.3, max([2, *speed_ups.values()]) * 1.3), ylim=(height, -1))
        axes.tick_params(labelsize=8)
    figure.savefig(path, format=suffix[1:].lower())
