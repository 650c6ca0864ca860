"""The SGLang plugin. docs/sglang.md is its manual."""

import logging
from functools import partial
from importlib import import_module
from importlib.metadata import version

from csakit.integrations.sglang.hooks import HOOKS
from csakit.integrations.sglang.policy import conditions, obstacle, read_switch

logger = logging.getLogger(__name__)


def register() -> None:
    """The entry point. SGLang runs it in each process before a device is chosen, so it must not touch CUDA."""
    registry = import_module("sglang.srt.plugins.hook_registry")
    switch = read_switch()
    general = obstacle(switch)
    hooks = [] if general else [hook for hook in HOOKS if conditions(hook.name, switch)]
    replaced, mismatches = [], []
    for hook in hooks:
        if mismatch := hook.mismatch():
            mismatches.append(f"; not {hook.name}: {mismatch}")
            continue
        registry.HookRegistry.register(hook.target, partial(hook.around, switch), registry.HookType.AROUND)
        replaced.append(f"{hook.name} ({conditions(hook.name, switch)})")
    summary = f"nothing: {general}" if general else (", ".join(replaced) or "nothing") + "".join(mismatches)
    # SGLang sets up logging after its plugins, so a lower level would be dropped.
    logger.warning("csakit %s replaces %s", version("csakit"), summary)
