"""What `csakit run` reports, as an object for JSON and as text."""

import math
from typing import Any

from rich.text import Text

from csakit.cli.check import Check
from csakit.cli.job import Job, Phase
from csakit.cli.output import console
from csakit.layer.config import SELECTING_RATIO

KINDS = {0: "window only", 4: "ratio 4", 128: "ratio 128"}


def layer_report(job: Job, check: Check) -> dict[str, Any]:
    findings = check.findings()
    return {
        "ratio": job.layer.ratio,
        "verified": all(finding.passed for finding in findings.values()),
        **rates_of([job.prefill], [job.decode]),
        "cache_bytes": job.cache.nbytes,
        "sampled_tokens": len(check.samples),
        "checks": {
            name: {"passed": passed, "error": error if math.isfinite(error) else None}
            for name, (passed, error) in findings.items()
        },
    }


def rates_of(prefilled: list[Phase], decoded: list[Phase]) -> dict[str, float | None]:
    """Of the same tokens through all these layers."""
    rates: dict[str, float | None] = {}
    for name, phases in (("prefill", prefilled), ("decode", decoded)):
        tokens = rates[f"{name}_tokens"] = phases[0].tokens
        rates[f"{name}_tokens_per_second"] = tokens / sum(phase.seconds for phase in phases) if tokens else None
    return rates


def show(report: dict[str, Any]) -> None:
    out = console()

    def line(label: str, text: str, style: str = "") -> None:
        out.print(Text.assemble((f"{label:<9}", "bold"), (text, style)))

    line("Model", "{weights}: hidden size {hidden_size}, {heads} heads, k = {k}".format(**report))
    line("Path", "{backend} on {device} ({device_name})".format(**report))
    line("Context", "{batch:,} x {context:,} tokens".format(**report))
    for layer in report["layers"]:
        out.print()
        line("Layer", KINDS[layer["ratio"]])
        for phase in ("prefill", "decode"):
            if tokens := layer[f"{phase}_tokens"]:
                line(phase.title(), f"{tokens:,} tokens at {layer[f'{phase}_tokens_per_second']:,.0f} tokens/s")
        keys = f" and {report['keys']} keys" if layer["ratio"] == SELECTING_RATIO else ""
        line("Cache", f"{layer['cache_bytes'] / 2**20:,.2f} MiB, with fp8 entries{keys}")
        verdict, style = ("passed", "green") if layer["verified"] else ("FAILED", "red")
        line("Check", f"{verdict} on {layer['sampled_tokens']} sampled tokens", style)
        for name, finding in layer["checks"].items():
            error = "not finite" if finding["error"] is None else f"{finding['error']:.2%}"
            measure = f"{error} differ from the reference's" if name == "picks" else f"error {error}"
            verdict, style = ("ok", "") if finding["passed"] else ("WRONG", "red")
            line("", f"{name:<13}{verdict:<7}{measure}", style)
    for name in ("output", "plot"):
        if report[name]:
            line(name.title(), report[name])
