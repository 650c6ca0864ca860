"""The `csakit` command. docs/command.md is its manual."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import typer

from csakit.cli import bench, info, run

# Whether this is click's class or typer's own copy depends on typer's version, and typer exports only the subclass.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(help="Kernels for compressed sparse attention.", add_completion=False, rich_markup_mode=None)
for _command in (run.run, bench.bench, info.info):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0 on success, 1 if a check or a benchmark row failed, and 2 if the request could not be served."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = typer.main.get_command(app).main(arguments, prog_name="csakit", standalone_mode=False)
    except _UsageError as error:
        _refuse(error.format_message())
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        _refuse(str(error))
    sys.exit(status or 0)


def _refuse(reason: str) -> NoReturn:
    print("csakit:", *reason.split(), file=sys.stderr)
    sys.exit(2)
