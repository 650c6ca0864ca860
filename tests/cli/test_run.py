import dataclasses
import subprocess
import sys

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import csakit
from csakit.layer import selector
from tests.cli.command import assert_refused, command, on_best_paths
from tests.layer.checkpoints import HIDDEN, LAYER, K, named, random_weights, write


@pytest.fixture
def small(tmp_path):
    """The arguments that run a small layer."""
    return "run", "--checkpoint", write(tmp_path / "model"), "--layer", LAYER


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
@pytest.mark.parametrize(
    ("model", "hidden_size", "k", "context"), [("flash", 4096, 512, 2304), ("pro", 7168, 1024, 40)]
)
def test_seeded_models(device, model, hidden_size, k, context):
    options = "--model", model, "--context", context, "--decode", 8, "--device", device
    report = assert_verified(command("run", "--json", *options))
    assert (report["backend"], report["hidden_size"], report["k"]) == (csakit.backend(device), hidden_size, k)
    assert (report["prefill_tokens"], report["decode_tokens"]) == (context - 8, 8)
    assert report["cache_bytes"] == -(-context // 256) * (37440 + 8448)


@pytest.mark.parametrize("keys", ["fp8", "bf16", "fp4"])
def test_every_format_passes_on_every_path(small, device, keys):
    options = "--keys", keys, "--context", 601, "--batch", 3, "--chunk", 150, "--decode", 9, "--device", device
    report = assert_verified(command(*small, "--json", *options))
    assert list(report["checks"]) == ["entries", "keys", "projections", "queries", "picks"]


@pytest.mark.parametrize("context", [1, 2, 3, 4, 5, 8])
def test_shortest_contexts(small, context):
    assert_verified(command(*small, "--json", "--context", context))


@pytest.mark.parametrize("scale", [0, 1e-12, 1e4])
def test_inputs_of_any_scale_pass(small, files, scale):
    hidden = scale * torch.randn(200, HIDDEN, generator=torch.Generator().manual_seed(0))
    assert_verified(command(*small, *files(hidden), "--json"))


@pytest.mark.parametrize(
    ("leading", "dtype"), [((99,), torch.bfloat16), ((1, 99), torch.float16), ((3, 99), torch.float32)]
)
def test_output_is_shaped_like_the_input(small, files, tmp_path, leading, dtype):
    assert_verified(command(*small, *files(torch.randn(*leading, HIDDEN).to(dtype)), "--json"))
    ((name, indices),) = load_file(tmp_path / "out.safetensors").items()
    assert (name, indices.dtype, indices.shape) == ("indices", torch.int32, (*leading, K))
    seen, columns = torch.arange(1, 100)[:, None] // 4, torch.arange(K)
    assert ((indices >= 0) == (columns < seen)).all()
    assert (indices < seen).all()
    assert (indices[..., : 4 * K, :] == columns.where(columns < seen[: 4 * K], -1)).all()
    assert {path.name for path in tmp_path.iterdir()} == {"model", "in.safetensors", "out.safetensors"}
    assert (tmp_path / "out.safetensors").stat().st_mode == (tmp_path / "model/config.json").stat().st_mode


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


def unmapped_locations(step, arguments, options):
    step(*arguments, **options)
    return options["positions_out"]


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
        (unmapped_locations, "picks"),
        (last_pick_out_of_range, "picks"),
    ],
)
@pytest.mark.parametrize("keys", ["fp8", "fp4"])
def test_wrong_result_fails_the_check(small, tmp_path, monkeypatch, keys, fault, stage):
    monkeypatch.setattr(
        selector, "decode_step", lambda *arguments, **options: fault(csakit.decode_step, list(arguments), options)
    )
    output = tmp_path / "out.safetensors"
    outcome = command(
        *small, "--context", 400, "--batch", 2, "--decode", 8, "--keys", keys, "--output", output, "--json"
    )
    assert (outcome.status, outcome.report["verified"]) == (1, False)
    assert not outcome.report["checks"][stage]["passed"]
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
        (["--layer", 3], "ratio-4 layers are 2"),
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
