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
