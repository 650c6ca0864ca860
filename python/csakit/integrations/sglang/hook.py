"""One of SGLang's functions, and what runs in its place."""

import inspect
import logging
import pkgutil
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from csakit.integrations.sglang.calls import Call, Step
from csakit.integrations.sglang.policy import Switch, takes

Stock: TypeAlias = Any
"""An object of one of SGLang's classes, which cannot be imported for their types."""

logger = logging.getLogger(__name__)


class Hook:
    """`replacement` has the parameters of the function at the dotted path `target`.

    It refuses a call by raising ValueError or TypeError before it writes anything, and the stock code then runs.
    `rows` names the tensor that gives a call's device and number of rows; by default it is the first parameter.
    `details` adds the other fields of a `Call`, from the arguments by name.
    """

    def __init__(
        self,
        target: str,
        replacement: Callable[..., object],
        rows: str | None = None,
        details: Callable[..., Call] = lambda call, /, **_: call,
    ) -> None:
        self.target, self.replacement = target, replacement
        self.name = target.rpartition(".")[2]
        self._parameters = list(inspect.signature(replacement).parameters)
        self._rows, self._details = rows or self._parameters[0], details

    def mismatch(self) -> str | None:
        """Why the installed target is not the function that the replacement was written for. Imports the target."""
        try:
            found = list(inspect.signature(pkgutil.resolve_name(self.target)).parameters)
        except Exception as error:  # An import can raise anything, and the other hooks may still be sound.
            return f"{type(error).__name__}: {' '.join(str(error).split())}"
        return None if found == self._parameters else f"its parameters have changed to ({', '.join(found)})"

    def around(self, switch: Switch, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        # A traced graph serves every number of rows, so it cannot hold a choice that depends on them.
        if not torch.compiler.is_compiling() and self._takes(switch, args, kwargs):
            try:
                return self.replacement(*args, **kwargs)
            except (ValueError, TypeError) as refusal:
                logger.debug("csakit leaves %s to SGLang: %s", self.name, refusal)
        return original(*args, **kwargs)

    def _takes(self, switch: Switch, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        rows = arguments.get(self._rows)
        if not isinstance(rows, torch.Tensor) or rows.dim() == 0:
            return False
        return takes(self.name, switch, self._details(Call(rows.device, len(rows)), **arguments))


def refuse_if(condition: object, configuration: str) -> None:
    if condition:
        raise ValueError(f"it does not serve {configuration}")


def step_of(forward_batch: Stock) -> Step:
    mode = forward_batch.forward_mode
    if mode.is_idle():
        return "idle"
    return "decode" if mode.is_decode() else "verify" if mode.is_target_verify() else "prefill"
