"""Turns a sound call into one that a faulty caller might make. Each function returns the arguments that it changes."""

import torch

from tests.core.harness import WILD
from tests.reference.compare import bits

_WIDE = [-(2**63), -(2**32), 2**31, 2**32, 2**32 + 1, 2**40, 2**62, 2**63 - 1]
_RECORDS = ("events", "writes", "closing", "kept")
_WORDS = ["fp8", "bf16", "fp4", "serving", "reference", "legacy", "tokens"]


def _near_sizes(call):
    sizes = {size for tensor in call.tensors.values() for size in tensor.shape} | {0, 4, 128}
    return [size + step for size in sorted(sizes) for step in (-1, 0, 1)]


def wild_contents(call, draw):
    """Indices and lengths just outside or far outside anything, and numbers of any bits."""
    changes = {}
    for name, tensor in call.tensors.items():
        if not tensor.numel() or draw.flip():
            continue
        changes[name] = tensor.clone(memory_format=torch.contiguous_format)
        words = changes[name].view(torch.int32) if name in _RECORDS else bits(changes[name])
        if tensor.is_floating_point():
            special = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-40, 0]).to(tensor.dtype)
            choices = bits(special)
        elif words.dtype == torch.uint8:
            choices = torch.tensor([0, 0x7F, 0x80, 0xFE, 0xFF], dtype=torch.uint8)
        else:
            far = [*WILD, 2**31 - 2, 2**31 - 4, 2**31 - 128, *(_WIDE if words.dtype == torch.int64 else [])]
            choices = torch.tensor(draw.choice([far, _near_sizes(call), far + _near_sizes(call)]), dtype=words.dtype)
        count = draw.size(1, min(words.numel(), 4096))
        values = choices[torch.randint(len(choices), (count,))]
        places = torch.randint(words.numel(), (count,)).unique()
        words.view(-1)[places] = values[: len(places)]
    return changes


def wild_option(call, draw):
    options = [each for each in call.operator._schema.arguments if each.default_value is not None]
    if not options:
        return {}
    option = draw.choice(options)
    choices = {
        bool: [not call.arguments.get(option.name, option.default_value)],
        int: draw.choice([WILD + _WIDE, _near_sizes(call), [1 << power for power in range(22)]]),
        float: [0.0, -1.0, 1e300, 1e-300, torch.inf, torch.nan],
        str: _WORDS,
    }
    return {option.name: draw.choice(choices[type(option.default_value)])}


def smaller_size(call, draw):
    """In one tensor, or in all that have it."""
    name, tensor = draw.choice(list(call.tensors.items()))
    size = draw.choice(tensor.shape)
    smaller = draw.choice([0, size // 2, max(size - 1, 0)])
    tensors = call.tensors if draw.flip(0.7) else {name: tensor}
    return {n: t[tuple(slice(smaller if each == size else None) for each in t.shape)] for n, t in tensors.items()}


def missing_tensors(call, draw):
    return dict.fromkeys(draw.choices(list(call.tensors), k=min(draw.randint(1, 2), len(call.tensors) - 1)))


def broadcast_input(call, draw):
    inputs = [(name, tensor) for name, tensor in call.tensors.items() if name not in call.written and len(tensor)]
    return {name: tensor[-1:].expand(tensor.shape) for name, tensor in draw.sample(inputs, min(len(inputs), 1))}


MISTAKES = [wild_contents, wild_contents, wild_contents, wild_option, smaller_size, missing_tensors, broadcast_input]
