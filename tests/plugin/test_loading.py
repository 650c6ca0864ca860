"""The entry point, and what `csakit info` says of it."""

import os
from importlib import import_module
from unittest import mock

import pytest
import torch

from csakit.integrations.sglang import policy, status
from csakit.integrations.sglang.faster import FASTER
from csakit.integrations.sglang.hooks import HOOKS
from tests.cli.command import assert_refused, command

NAMES = {hook.name for hook in HOOKS}
SEAM = "forward_c4_indexer"


def patched():
    registry = import_module("sglang.srt.plugins").HookRegistry
    return {target.rpartition(".")[2] for target in registry._patched}


def applied(report):
    return {name for name, hook in report["hooks"].items() if hook["applied"]}


def test_the_table_names_only_hooks():
    assert len(NAMES) == len(HOOKS)
    assert set(FASTER) <= NAMES


@pytest.mark.parametrize(("paths", "measured"), [(["sm80", "sm90"], True), (["sm80"], False), ([], False)])
def test_the_table_holds_only_for_hopper(monkeypatch, paths, measured):
    monkeypatch.setattr(policy, "backends", lambda device: paths)
    monkeypatch.setattr(policy, "backend", lambda device: paths[-1])
    assert policy.is_measured(torch.device("cuda", 0)) == measured
    assert not policy.is_measured(torch.device("cpu"))


@pytest.mark.parametrize(
    ("switch", "wanted"), [("on", NAMES), ("auto", set(FASTER)), ("", set(FASTER)), ("off", set())]
)
def test_one_line_names_what_is_replaced_and_cuda_is_untouched(server, switch, wanted):
    library = import_module("csakit.ops.library")
    with mock.patch.object(torch.cuda, "_lazy_init") as start_cuda, mock.patch.object(library, "_module") as native:
        (line,) = server.load(switch)
    assert start_cuda.mock_calls == native.mock_calls == []
    assert patched() == wanted == {name for name in NAMES if f" {name} (" in line}
    assert applied(status.load_and_inspect()) == wanted


@pytest.mark.parametrize(("version", "known"), [("1.0.1.post1+cu13", True), ("1.0.10", False), ("1.0.1rc1", False)])
def test_an_unknown_version_is_left_alone(server, version, known):
    import_module("sglang").__version__ = version
    (line,) = server.load("on")
    report = status.load_and_inspect()
    assert patched() == applied(report) == (NAMES if known else set())
    if not known:
        assert "replaces nothing" in line
        assert version in line
        assert version in report["problem"]


def test_rocm_is_left_alone(server):
    torch.version.hip = "7.0"
    (line,) = server.load("on")
    assert "replaces nothing: it has no kernels for ROCm" in line
    assert patched() == set()


def _another_seam(self, x, other):
    pass


@pytest.mark.parametrize(("changed", "reason"), [(_another_seam, "self, x, other"), (None, "TypeError")])
def test_a_changed_seam_is_left_alone(server, changed, reason):
    server.replace(SEAM, changed)
    (line,) = server.load("on")
    report = status.load_and_inspect()
    assert server.named(SEAM) is changed
    assert patched() == applied(report) == NAMES - {SEAM}
    assert reason in line.partition(f"not {SEAM}: ")[2]
    assert reason in report["hooks"][SEAM]["detail"]


def test_a_hook_that_sglang_fails_to_apply_is_reported(server):
    registry = import_module("sglang.srt.plugins").HookRegistry
    with mock.patch.object(registry, "_apply_target", side_effect=OSError):
        server.load("on")
    report = status.load_and_inspect()
    assert applied(report) == set()
    assert "did not apply" in report["hooks"][SEAM]["detail"]


def test_the_allow_list_is_reported(server):
    os.environ["SGLANG_PLUGINS"] = "another"
    assert server.load("on") == []
    assert patched() == set()
    assert "SGLANG_PLUGINS" in status.load_and_inspect()["problem"]


def test_a_bad_switch_leaves_the_server_as_it_was(server):
    (line,) = server.load("yes")
    assert "Failed to execute general plugin: csakit" in line
    assert patched() == set()


def test_info_runs_the_loader_in_another_process(sglang_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(sglang_folder), prepend=os.pathsep)
    monkeypatch.setattr(status, "find_spec", lambda name: True)
    monkeypatch.setattr("csakit.cli.info.gpus", list)
    monkeypatch.delenv("CSAKIT_SGLANG", raising=False)
    out = command("info").out
    # That process has neither DeepGEMM nor FlashMLA.
    wanted = [name for name in FASTER if "mqa_logits" not in name and not name.startswith("flash_mla")]
    assert f"1.0.1: {len(wanted)} of {len(HOOKS)} hooks applied, but no GPU here" in out
    assert f"csakit ({FASTER[wanted[0]][0]}" in out


def test_info_says_when_sglang_is_absent(monkeypatch):
    monkeypatch.setattr(status, "find_spec", lambda name: None)
    assert "sglang  not installed" in command("info").out
    assert command("info", "--json").report["sglang"] is None


def test_info_says_when_sglang_is_broken(monkeypatch, tmp_path):
    (tmp_path / "sglang.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    outcome = command("info")
    assert outcome.status == 0
    assert "SGLang's loader failed: ModuleNotFoundError: No module named 'a_missing_dependency'" in outcome.out
    monkeypatch.setenv("CSAKIT_SGLANG", "yes")
    assert_refused(command("info"), "CSAKIT_SGLANG", "'yes'")
