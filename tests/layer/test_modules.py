import math

import pytest
import torch

import csakit
from csakit.layer.codes import read_pages
from csakit.layer.config import Rotary


def test_rotary_table_is_exact_to_float32_at_a_million():
    table = csakit.rotary_table(1 << 20)
    for position in (0, 1, 65536, 999_999, (1 << 20) - 1):
        ramps = [min(max((pair - 15) / 10, 0), 1) for pair in range(32)]
        angles = [position * 160000 ** (-pair / 32) * (1 - ramp + ramp / 16) for pair, ramp in enumerate(ramps)]
        expected = torch.tensor([[math.cos(angle), math.sin(angle)] for angle in angles]).flatten()
        torch.testing.assert_close(table[position], expected, rtol=0, atol=2**-24)


def test_rotary_table_without_yarn():
    table = csakit.rotary_table(1001, Rotary(theta=10000, factor=1))
    assert table[1000, 63].item() == pytest.approx(math.sin(1000 * 10000 ** (-31 / 32)), abs=2**-24)


@pytest.mark.parametrize(("ratio", "width"), [(4, 512), (4, 128), (128, 512)])
def test_compressor_stores_the_entries_of_its_weights(device, ratio, width):
    tokens = 2 * ratio + 1
    compressor = csakit.Compressor(64, ratio, width, format="bf16", hadamard=False, device=device)
    compressor.ape.normal_()
    compressor.norm.weight.uniform_(0.5, 1.5)
    hidden = torch.randn(tokens, 64, device=device).bfloat16()
    lengths, zero = torch.tensor([[tokens], [0]], dtype=torch.int32, device=device)
    plan = csakit.plan_prefill(ratio, lengths, lengths, zero, zero[None] + 1)
    cache, freqs = compressor.new_cache(2), csakit.rotary_table(tokens, device=device)
    compressor(hidden, plan, compressor.new_state(1), cache, freqs)

    values, gates = (hidden[:-1].double() @ each.weight.double().T for each in (compressor.wkv, compressor.wgate))
    gates += compressor.ape.repeat(2, 1)
    second = [
        torch.cat([each[:4, :width], each[4:, width:]]) if ratio == 4 else each[ratio:] for each in (values, gates)
    ]
    pooled = (second[0] * second[1].softmax(0)).sum(0)
    expected = pooled / (pooled.square().mean() + 1e-6).sqrt() * compressor.norm.weight
    stored = read_pages(compressor, cache[1:])
    # One rounding to bf16, and float32's error in sums of 64 and of 128 terms near 1.
    torch.testing.assert_close(stored[1, :-64].double(), expected[:-64], rtol=2**-8, atol=192 * 2**-23)
    assert not cache[0].any()
    assert not stored[2:].any()


def test_compressor_has_deepseeks_names_and_survives_a_cast():
    compressor = csakit.Compressor(64).to(torch.bfloat16)
    assert set(compressor.state_dict()) == {"wkv.weight", "wgate.weight", "ape", "norm.weight"}
    assert compressor.branch(compressor.new_state(1), compressor.new_cache(1)).ape.dtype == torch.float32


def test_compressor_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match="ratio"):
        csakit.Compressor(64, 8)
    with pytest.raises(ValueError, match="fp4"):
        csakit.Compressor(64, format="fp4")
    compressor, one = csakit.Compressor(64), torch.ones(1, dtype=torch.int32)
    with pytest.raises(ValueError, match="plan has ratio 128"):
        compressor(None, csakit.plan_decode(128, one, one), compressor.new_state(2), compressor.new_cache(1), None)
