"""Reads safetensors and JSON files. Every failure is a `ValueError` that names the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_SINGLE = "model.safetensors"
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, whose content has not been fetched",
    b"PK\x03\x04": "it is a zip archive, such as torch.save writes, and not safetensors",
    b"GGUF": "it is a GGUF file, and not safetensors",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names `path` in the errors of a block that reads it."""
    if not path.is_file():
        raise ValueError(f"cannot read {path}: {'it is not a file' if path.exists() else 'there is no such file'}")
    try:
        yield
    except (OSError, SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        reason = error if isinstance(error, OSError) else _other_format(path) or error
        raise ValueError(f"cannot read {path}: {reason}") from error


def _other_format(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(32)
    return next((reason for magic, reason in _OTHER_FORMATS.items() if start.startswith(magic)), None)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """A safetensors file. Only its header is read."""
    with reading(path), safe_open(path, "pt") as file:
        yield file


def read_object(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError(f"cannot read {path}: it does not hold a JSON object")
    return content


def is_listed(path: Path) -> bool:
    """Whether the folder has this name. A broken link counts, so that it is reported rather than passed over."""
    return path.is_symlink() or path.exists()


def tensor_files(checkpoint: Path) -> list[tuple[str, Path]]:
    """Each tensor's name and file, for a checkpoint's folder or its one file. Indexed shards are not opened."""
    if not checkpoint.is_dir():
        files = [checkpoint]
    elif is_listed(checkpoint / _SINGLE):
        files = [checkpoint / _SINGLE]
    elif is_listed(index := checkpoint / f"{_SINGLE}.index.json"):
        shards = read_object(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise ValueError(f"cannot read {index}: it has no weight_map from tensors to files")
        paths = {shard: checkpoint / shard for shard in set(shards.values())}
        return [(name, paths[shard]) for name, shard in shards.items()]
    else:
        files = sorted(path for path in checkpoint.iterdir() if path.suffix == ".safetensors" and path.name[0] != ".")
    if not files:
        raise ValueError(f"{checkpoint} holds no .safetensors file")
    found = []
    for path in files:
        with open_tensors(path) as file:
            found += [(name, path) for name in file.keys()]  # noqa: SIM118 (it is not a mapping)
    return found
