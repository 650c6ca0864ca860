"""Where the commands write: the terminal, and files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """Styles only what it is told to, and only on a terminal. No text is read as markup, and no line is broken."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def require_writable(path: Path) -> None:
    """Fails before the work is done, rather than after it."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK | os.X_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise ValueError(f"cannot write {path}: permission denied")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block succeeds."""
    target = path.resolve()
    draft = target.with_name(f".csakit-{secrets.token_hex(8)}.part")
    try:
        # safetensors makes its files private, whatever the umask.
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
