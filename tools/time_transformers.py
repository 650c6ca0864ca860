"""Times transformers' attention with and without `accelerate`, side by side, and measures peak memory.

    python tools/time_transformers.py            V4-Flash's attention shapes on a GPU of 80 GB, in bf16
    python tools/time_transformers.py --small    small shapes, on a CPU if there is no GPU

The exit status is 1 if a section failed. The others run all the same.
"""

import argparse
import copy
import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import csakit
from csakit.integrations.transformers import accelerate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARY = 256
DECODE_STEPS = 64


class Sizes(NamedTuple):
    attention: dict[str, int]
    prefill: int
    long_prefill: int
    forwards: tuple[int, ...]


FLASH = Sizes({}, 8192, 131072, (8192, 16384, 32768, 65536))
SMALL = Sizes(
    {"hidden_size": 64, "num_attention_heads": 2, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32}
    | {"index_n_heads": 8, "index_topk": 16},
    256,
    4096,
    (256, 512),
)


class Call(NamedTuple):
    """The arguments that a model gave its attention module."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def on(self, model: Any, cache: Any) -> torch.Tensor:  # noqa: ANN401
        """Repeats the call on a model's first attention module, with another cache."""
        options = {name: cache if name in ("cache", "past_key_values") else each for name, each in self.options.items()}
        return model.layers[0].self_attn(*self.arguments, **options)[0]


def new_model(sizes: Sizes, ratios: list[int]) -> torch.nn.Module:
    """Its weights are made on the device. The experts are tiny, since only attention is measured."""
    config = transformers.DeepseekV4Config(
        vocab_size=VOCABULARY,
        moe_intermediate_size=128,
        n_routed_experts=2,
        num_experts_per_tok=1,
        num_hidden_layers=len(ratios),
        compress_ratios=ratios,
        rope_scaling={"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
        experts_implementation="eager",
        **sizes.attention,
    )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.DeepseekV4Model(config).bfloat16().eval().requires_grad_(False)


def new_cache(model: Any) -> transformers.DynamicCache:  # noqa: ANN401
    return transformers.DynamicCache(config=model.config)


def random_tokens(count: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (1, count), device=DEVICE)


def calls_of(model: Any, pieces: list[torch.Tensor]) -> list[Call]:  # noqa: ANN401
    """Runs the model over these tokens in turn."""
    calls, cache = [], new_cache(model)
    module = model.layers[0].self_attn
    with module.register_forward_pre_hook(lambda _, *given: calls.append(Call(*given)), with_kwargs=True):
        for piece in pieces:
            model(piece, None, None, cache)
    return calls


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def seconds(*calls: Callable[[], object]) -> float:
    """For each of these calls, made back to back."""
    wait()
    began = time.perf_counter()
    for call in calls:
        call()
    wait()
    return (time.perf_counter() - began) / len(calls)


def with_peak(call: Callable[[], torch.Tensor]) -> str:
    """The time of a call, and the most memory that torch held meanwhile, weights and inputs included."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    results = []
    taken = seconds(lambda: results.append(call()))
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GiB" if DEVICE.type == "cuda" else "not measured"
    if not results[0].isfinite().all():
        raise ArithmeticError("the result is not finite")
    return f"{taken * 1e3:,.1f} ms, peak memory {peak}"


def side_by_side(sizes: Sizes) -> None:
    """One ratio-4 module. Each side gets the arguments that its own model gives it, but for the last."""
    stock, pieces = new_model(sizes, [4]), [random_tokens(sizes.prefill), *random_tokens(DECODE_STEPS).split(1, 1)]
    stock_calls = calls_of(stock, pieces)
    times, outputs = {}, {}
    for name, format in (("stock", None), ("bf16", "bf16"), ("fp8", "fp8"), ("bf16, stock masks", "bf16")):
        model = stock if format is None else accelerate(copy.deepcopy(stock), format)
        prompt, *steps = stock_calls if "stock" in name else calls_of(model, pieces)
        prefills, decodes = [], []
        for _ in range(3 if format is None else 7):
            cache = new_cache(model)
            prefills.append(seconds(partial(prompt.on, model, cache)))
            decodes.append(seconds(*(partial(step.on, model, cache) for step in steps)))
        cache = new_cache(model)
        outputs[name] = torch.cat([call.on(model, cache) for call in (prompt, *steps)], 1).float()
        prefill, decode = times[name] = statistics.median(prefills), statistics.median(decodes)
        difference = (outputs[name] - outputs["stock"]).norm() / outputs["stock"].norm()
        print(
            f"  {name:<18} prefill of {sizes.prefill}: {prefill * 1e3:7.2f} ms ({times['stock'][0] / prefill:4.1f}x)   "
            f"decode: {decode * 1e6:6.0f} us ({times['stock'][1] / decode:4.1f}x)   off stock by {difference:.2%}"
        )


def long_prefill(sizes: Sizes) -> None:
    """One ratio-4 module, in one call."""
    model = accelerate(new_model(sizes, [4]))
    hidden = torch.randn(1, sizes.long_prefill, model.config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
    module = model.layers[0].self_attn
    module(hidden[:, : sizes.prefill])
    print(f"  {sizes.long_prefill} tokens:", with_peak(lambda: module(hidden, None, None, None, new_cache(model))[0]))


def whole_forward(sizes: Sizes) -> None:
    """A model with a layer of each kind."""
    model = accelerate(new_model(sizes, [0, 4, 128]))
    model(random_tokens(sizes.forwards[0]))
    for count in sizes.forwards:
        print(f"  {count:>6} tokens:", with_peak(lambda count=count: model(random_tokens(count)).last_hidden_state))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    sizes, status = SMALL if parser.parse_args().small else FLASH, 0
    if sizes is FLASH and DEVICE.type != "cuda":
        parser.error("there is no GPU: use --small")
    sys.stdout.reconfigure(line_buffering=True)
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{machine}, {csakit.backend(DEVICE)}, torch {torch.__version__}, transformers {transformers.__version__}")
    for section in (long_prefill, whole_forward, side_by_side):
        print(f"{section.__name__}: {section.__doc__}")
        try:
            with torch.no_grad():
                section(sizes)
        except Exception:
            traceback.print_exc()
            status = 1
        gc.collect()
        torch.cuda.empty_cache()
    return status


if __name__ == "__main__":
    sys.exit(main())
