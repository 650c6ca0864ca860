import dataclasses
import subprocess
import sys

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import csakit
from csakit.cli.plot import PicksPlot
from csakit.layer import core
from tests.cli.command import assert_refused, command
from tests.core.harness import on_best_paths
from tests.layer.cases import expect_close
from tests.layer.checkpoints import HIDDEN, LAYER, K, every_kind, named, random_weights, write


@pytest.fixture
def small(tmp_path):
    """The arguments that run a small layer."""
    return "run", "--checkpoint", write(tmp_path / "model", every_kind()), "--layer", LAYER


@pytest.fixture
def files(tmp_path):
    """The arguments that give it hidden states and ask for picks."""

    def arguments(hidden, name="hidden_states"):
        save_file({name: hidden}, tmp_path / "in.safetensors")
        return "--input", tmp_path / "in.safetensors", "--output", tmp_path / "out.safetensors"

    return arguments


def assert_verified(outcome):
    assert (outcome.status, outcome.err) == (0, ""), outcome
    assert outcome.report["verified"] is True
    return outcome.report


@on_best_paths
def test_seeded_layers_of_all_three_kinds(device):
    report = assert_verified(command("run", "--json", "--context", 136, "--decode", 2, "--device", device))
    assert (report["backend"], report["hidden_size"], report["k"]) == (csakit.backend(device), 4096, 512)
    assert (report["prefill_tokens"], report["decode_tokens"]) == (134, 2)
    assert [layer["ratio"] for layer in report["layers"]] == [0, 4, 128]
    window, state = 3 * 37440, 8 * 4 * (512 + 128) * 4
    assert [layer["cache_bytes"] for layer in report["layers"]][:2] == [window, window + state + 37440 + 8448]


@on_best_paths
def test_seeded_pro(device):
    report = assert_verified(
        command("run", "--json", "--model", "pro", "--ratio", 4, "--context", 4, "--device", device)
    )
    assert (report["hidden_size"], report["heads"], report["k"], len(report["layers"])) == (7168, 128, 1024, 1)


@pytest.mark.parametrize(
    ("layer", "keys", "stages"),
    [
        (0, "fp8", ""),
        (3, "fp8", "entries"),
        *((LAYER, keys, "entries keys queries picks") for keys in ("fp8", "bf16", "fp4")),
    ],
)
def test_every_kind_and_format_passes_on_every_path(small, device, layer, keys, stages):
    options = "--keys", keys, "--context", 601, "--batch", 3, "--chunk", 150, "--decode", 9, "--device", device
    (report,) = assert_verified(command(*small[:-1], layer, "--json", *options))["layers"]
    assert list(report["checks"]) == ["projections", "window", *stages.split(), "attention", "output"]


@pytest.mark.parametrize("layer", [0, LAYER, 3])
@pytest.mark.parametrize("context", [1, 2, 3, 4, 5, 8])
def test_shortest_contexts(small, layer, context):
    assert_verified(command(*small[:-1], layer, "--json", "--context", context))


@pytest.mark.parametrize("scale", [0, 1e-12, 1e4])
def test_inputs_of_any_scale_pass(small, files, scale):
    hidden = scale * torch.randn(200, HIDDEN, generator=torch.Generator().manual_seed(0))
    assert_verified(command(*small, *files(hidden), "--json"))


@pytest.mark.parametrize(
    ("leading", "dtype"), [((99,), torch.bfloat16), ((1, 99), torch.float16), ((3, 99), torch.float32)]
)
def test_output_is_shaped_like_the_input(small, files, tmp_path, leading, dtype):
    assert_verified(command(*small, *files(torch.randn(*leading, HIDDEN).to(dtype)), "--json"))
    tensors = load_file(tmp_path / "out.safetensors")
    shapes = {"indices": (torch.int32, (*leading, K)), "output": (torch.bfloat16, (*leading, HIDDEN))}
    assert {name: (each.dtype, each.shape) for name, each in tensors.items()} == shapes
    indices = tensors["indices"]
    seen, columns = torch.arange(1, 100)[:, None] // 4, torch.arange(K)
    assert ((indices >= 0) == (columns < seen)).all()
    assert (indices < seen).all()
    assert (indices[..., : 4 * K, :] == columns.where(columns < seen[: 4 * K], -1)).all()
    assert {path.name for path in tmp_path.iterdir()} == {"model", "in.safetensors", "out.safetensors"}
    assert (tmp_path / "out.safetensors").stat().st_mode == (tmp_path / "model/config.json").stat().st_mode


def test_input_may_be_a_link_to_a_file_with_other_tensors(small, tmp_path):
    tensors = {"attention_mask": torch.ones(1, 9).bool(), "hidden_states": torch.randn(1, 9, HIDDEN).half()}
    save_file(tensors | {"input_ids": torch.arange(9)}, tmp_path / "blob")
    (tmp_path / "in.safetensors").symlink_to("blob")
    assert assert_verified(command(*small, "--input", tmp_path / "in.safetensors", "--json"))["decode_tokens"] == 4


@pytest.mark.parametrize(("number", "names"), [(0, {"output"}), (3, {"output", "entries"})])
def test_output_is_the_layers(small, files, tmp_path, number, names):
    hidden = torch.randn(200, HIDDEN).bfloat16()
    assert_verified(command(*small[:-1], number, *files(hidden), "--entries", "--json", "--device", "cpu"))
    layer, tensors = csakit.load_layer(small[2], number), load_file(tmp_path / "out.safetensors")
    cache = csakit.PagedCache(layer, 200)
    assert set(tensors) == names
    expect_close(tensors["output"], layer(hidden, cache.extend({cache.add(): 200})), "the output")


@pytest.mark.parametrize(("name", "start"), [("picks.png", b"\x89PNG"), ("picks.SVG", b"<?xml")])
def test_plot_is_written_beside_the_output(small, tmp_path, name, start):
    pytest.importorskip("matplotlib")
    options = "--context", 300, "--plot", tmp_path / name, "--output", tmp_path / "out.safetensors"
    assert command(*small, *options).status == 0
    assert (tmp_path / name).read_bytes().startswith(start)
    assert "indices" in load_file(tmp_path / "out.safetensors")


def test_plot_counts_each_pick_in_its_cell():
    plot = PicksPlot(tokens=12, k=1)
    plot.add(0, torch.tensor([-1, -1, -1, 0, 0, 0, 0, 1])[:, None])
    plot.add(8, torch.tensor([0, 1, 1, 2])[:, None])
    none = torch.nan
    wanted = torch.tensor([[none, none, none], [1, none, none], [0, 1, none], [1, 0, none], [0, 0, 1]])
    torch.testing.assert_close(plot.shares()[[2, 3, 7, 8, 11]], wanted, equal_nan=True)
    coarse = PicksPlot(tokens=6144, k=1)
    coarse.add(6136, torch.tensor([0, 1, 1, 1, 2, 3, 4, 4])[:, None])
    assert coarse.shares()[-1, :4].tolist() == [4 / 16, 2 / 16, 2 / 16, 0]


def test_plot_says_what_to_install(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_refused(command(*small, "--plot", tmp_path / "picks.png"), "csakit[plot]")


def test_text_report_shows_names_as_they_are(tmp_path):
    folder = write(tmp_path / "[red]:smile:{k}")
    outcome = command("run", "--checkpoint", folder, "--layer", LAYER, "--context", 100, "--device", "cpu")
    assert (outcome.status, outcome.err) == (0, "")
    assert all(text in outcome.out for text in (str(folder), csakit.backend("cpu"), "tokens/s", "MiB", "passed"))
    assert "\x1b" not in outcome.out


def test_module_runs_as_a_program(small):
    arguments = [sys.executable, "-m", "csakit", *map(str, small), "--context", "100", "--device", "cpu", "--json"]
    finished = subprocess.run(arguments, capture_output=True, text=True, check=True)
    (line,) = finished.stdout.splitlines()
    assert '"verified": true' in line


def neighbouring_queries(step, arguments, options):
    arguments[1] = arguments[1].roll(1, 0)
    return step(*arguments, **options)


def one_head_lost_in_decode(step, arguments, options):
    if arguments[3].writes is None:
        arguments[2] = arguments[2].index_fill(1, torch.tensor([0], device=arguments[2].device), 0)
    return step(*arguments, **options)


def state_lost_in_decode(step, arguments, options):
    if arguments[3].writes is None:
        arguments[4].state.zero_()
    return step(*arguments, **options)


def keys_without_bias(step, arguments, options):
    arguments[5] = dataclasses.replace(arguments[5], ape=torch.zeros_like(arguments[5].ape))
    return step(*arguments, **options)


def late_rotation(step, arguments, options):
    return step(*arguments, **options | {"freqs": options["freqs"].roll(1, 0)})


def short_window(step, arguments, options):
    window = dataclasses.replace(options["attention"].window, last=127)
    return step(*arguments, **options | {"attention": dataclasses.replace(options["attention"], window=window)})


def no_sink(step, arguments, options):
    return step(*arguments, **options | {"attention": dataclasses.replace(options["attention"], sink=None)})


def last_pick_out_of_range(step, arguments, options):
    locations = step(*arguments, **options)
    options["positions_out"][:, -1] = 1 << 30
    return locations


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        (neighbouring_queries, "picks"),
        (one_head_lost_in_decode, "picks"),
        (state_lost_in_decode, "entries"),
        (keys_without_bias, "keys"),
        (late_rotation, "entries"),
        (short_window, "attention"),
        (no_sink, "attention"),
        (last_pick_out_of_range, "picks"),
    ],
)
@pytest.mark.parametrize("keys", ["fp8", "fp4"])
def test_wrong_result_fails_the_check(small, tmp_path, monkeypatch, keys, fault, stage):
    monkeypatch.setattr(
        core, "decode_step", lambda *arguments, **options: fault(csakit.decode_step, list(arguments), options)
    )
    output = tmp_path / "out.safetensors"
    outcome = command(
        *small, "--context", 400, "--batch", 2, "--decode", 8, "--keys", keys, "--output", output, "--json"
    )
    assert (outcome.status, outcome.report["verified"]) == (1, False)
    assert not outcome.report["layers"][0]["checks"][stage]["passed"]
    assert not output.exists()


def test_overflow_fails_the_check_in_both_reports(small, files):
    arguments = *small, *files(torch.full((40, HIDDEN), 3e38)), "--device", "cpu"
    text, as_json = command(*arguments), command(*arguments, "--json")
    assert (text.status, as_json.status) == (1, 1)
    assert "FAILED" in text.out
    assert "NaN" not in as_json.out


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--context", 0], "--context"),
        (["--context", "long"], "--context"),
        (["--context", 4097], "maximum of 4096"),
        (["--batch", -1], "--batch"),
        (["--batch", 10**9], "MiB"),
        (["--model", "[/ultra]"], "[/ultra]"),
        (["--keys", "int8"], "--keys"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "cuda:99"], "no such GPU"),
        (["--layer", 4], "no layer 4"),
        (["--ratio", 8], "--ratio"),
        (["--ratio", 128], "is ratio 4"),
        (["--plot", "picks.txt"], ".png"),
        (["--plot", "absent/picks.png"], "no folder"),
        (["--plot", "picks.png", "--output", "picks.png"], "same file"),
        (["--plot", "picks.png", "--layer", 3], "ratio 4"),
        (["--entries"], "--output"),
        (["--input", "absent.safetensors"], "absent.safetensors"),
        (["--output", "absent/out.safetensors"], "no folder"),
        (["--output", "."], "not a regular file"),
        (["--fast"], "--fast"),
    ],
)
def test_bad_option_gets_one_line(small, options, complaint):
    assert_refused(command(*small, *options), complaint)


def test_checkpoint_and_layer_go_together(small):
    assert_refused(command(*small[:3]), "--layer")
    assert_refused(command("run", "--layer", 2), "--checkpoint")


@pytest.mark.parametrize(
    ("hidden", "complaint"),
    [
        (torch.ones(0, HIDDEN), "empty"),
        (torch.ones(0, 8, HIDDEN), "empty"),
        (torch.ones(8, HIDDEN + 8), f"[tokens, {HIDDEN}]"),
        (torch.ones(HIDDEN), f"[tokens, {HIDDEN}]"),
        (torch.ones(8, HIDDEN).long(), "I64"),
        (torch.ones(8, HIDDEN).index_fill(0, torch.tensor([5]), torch.nan), "token 5"),
        (torch.full((8, HIDDEN), 1e300, dtype=torch.float64), "not finite"),
        (torch.ones(4097, HIDDEN), "maximum of 4096"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(small, files, tmp_path, hidden, complaint):
    assert_refused(command(*small, *files(hidden)), complaint)
    assert not (tmp_path / "out.safetensors").exists()


def test_input_must_be_whole_named_and_as_the_options_say(small, files, tmp_path):
    assert_refused(command(*small, *files(torch.ones(8, HIDDEN), "states")), "hidden_states", "missing")
    arguments = files(torch.ones(8, HIDDEN))
    assert_refused(command(*small, *arguments, "--context", 9), "--context")
    arguments[1].write_bytes(arguments[1].read_bytes()[:-1])
    assert_refused(command(*small, *arguments), arguments[1])


def test_missing_tensor_gets_one_line_and_no_output(small, files, tmp_path):
    weights = random_weights()
    del weights["compressor.ape"]
    write(tmp_path / "model", named(weights))
    assert_refused(command(*small, *files(torch.ones(8, HIDDEN))), "layers.2.attn.compressor.ape")
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("target", ["in.safetensors", "link", "model/model.safetensors", "model/config.json"])
def test_output_may_not_be_an_input(small, files, tmp_path, target):
    arguments = files(torch.ones(8, HIDDEN))[:3]
    (tmp_path / "link").symlink_to(arguments[1])
    before = (tmp_path / target).read_bytes()
    assert_refused(command(*small, *arguments, tmp_path / target), "overwrite")
    assert (tmp_path / target).read_bytes() == before


def test_failed_write_keeps_the_old_output(small, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path):
        path.write_bytes(b"part")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr("csakit.cli.run.save_file", fill_the_disk)
    (output := tmp_path / "out.safetensors").write_bytes(b"old")
    assert_refused(command(*small, "--context", 8, "--output", output), output, "No space")
    assert output.read_bytes() == b"old"
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out.safetensors"}
