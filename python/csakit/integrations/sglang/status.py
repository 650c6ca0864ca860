"""Finds out whether the hooks take effect, by having SGLang load its plugins as a server would."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import TypedDict

from csakit.integrations.sglang.hook import Hook, Stock
from csakit.integrations.sglang.hooks import HOOKS
from csakit.integrations.sglang.policy import Switch, conditions, obstacle, read_switch

_MARK = "csakit status: "
_PATIENCE_SECONDS = 300


class HookStatus(TypedDict):
    applied: bool
    detail: str
    """The calls that it takes, or why it is not applied."""


class Status(TypedDict):
    version: str | None
    problem: str | None
    """Why no hook is applied, if one reason covers them all."""
    hooks: dict[str, HookStatus]


def status() -> Status | None:
    """None without SGLang. Its loader patches for good, so it runs in a process of its own."""
    if find_spec("sglang") is None:
        return None
    read_switch()
    command = [sys.executable, "-P", "-m", __name__]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return Status(version=None, problem=f"SGLang's loader took more than {_PATIENCE_SECONDS} s", hooks={})
    _, mark, report = probe.stdout.rpartition(_MARK)
    if not mark:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        return Status(version=None, problem=f"SGLang's loader failed: {cause}", hooks={})
    found: Status = json.loads(report.partition("\n")[0])
    return found


def load_and_inspect() -> Status:
    """Patches this process."""
    plugins, version = import_module("sglang.srt.plugins"), import_module("sglang").__version__
    switch = read_switch()
    if problem := obstacle(switch):
        return Status(version=version, problem=problem, hooks={})
    plugins.load_plugins()
    group = plugins.GENERAL_PLUGINS_GROUP
    if "csakit" not in plugins.load_plugins_by_group(group):
        declared = entry_points(group=group, name="csakit")
        problem = "SGLANG_PLUGINS leaves out csakit" if declared else "csakit's entry point is not installed"
        return Status(version=version, problem=problem, hooks={})
    hooks = {hook.name: _inspect(hook, switch, plugins.HookRegistry) for hook in HOOKS}
    return Status(version=version, problem=None, hooks=hooks)


def _inspect(hook: Hook, switch: Switch, registry: Stock) -> HookStatus:
    calls = conditions(hook.name, switch)
    if calls is None:
        return HookStatus(applied=False, detail="not measured to be faster")
    sources = [source.plugin_name for _, _, source in registry._hooks.get(hook.target, []) if source]
    if hook.target in registry._patched and "csakit" in sources:
        return HookStatus(applied=True, detail=calls)
    return HookStatus(applied=False, detail=hook.mismatch() or "SGLang did not apply it; its log says why")


if __name__ == "__main__":
    print(_MARK + json.dumps(load_and_inspect()))
