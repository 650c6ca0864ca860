"""csakit inside other packages."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """`csakit.integrations.transformers` imports transformers, so it waits for its first use."""
    if name != "transformers":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
