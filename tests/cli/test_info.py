import torch

import csakit
from tests.cli.command import assert_refused, command


def test_info_shows_the_chosen_path(device):
    listed = {each["device"]: each for each in command("info", "--json").report["devices"]}[str(device)]
    assert (listed["backend"], listed["backends"]) == (csakit.backend(device), csakit.backends(device))
    assert f"path {csakit.backend(device)}," in command("info").out


def test_unknown_path_gets_one_line(monkeypatch):
    monkeypatch.setenv("CSAKIT_BACKEND", "sse")
    assert_refused(command("info"), "CSAKIT_BACKEND")


def test_no_arguments_show_the_commands():
    outcome = command()
    assert outcome.status == 0
    assert all(name in outcome.out for name in ("run", "bench", "info"))


def test_a_gpu_that_cannot_be_served_is_explained(monkeypatch):
    """PyTorch is made to list more GPUs than there are, and the library cannot reach the last."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 99)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Model")
    assert "cuda:98 Model: csakit cannot use GPU 98: " in command("info").out
    assert_refused(command("run", "--device", "cuda:98"), "--device cuda:98: csakit cannot use GPU 98: ")
