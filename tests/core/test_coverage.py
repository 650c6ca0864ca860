"""A new operator fails here until it has the tests that every operator gets."""

import re
from pathlib import Path

import torch

from tests.core.calls import CALLS, record

OPERATORS = {name.removeprefix("csakit::") for name in torch._C._dispatch_get_all_op_names() if "csakit::" in name}


def test_every_operator_has_a_property_test():
    sources = (path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert {name for text in sources for name in re.findall(r'^@property_of\("(\w+)"\)', text, re.M)} == OPERATORS


def test_every_operator_has_a_recorded_call():
    """But one, whose arguments are addresses, which cannot be copied or moved."""
    recorded = {record(name, torch.device("cpu")).operator._opname for name in CALLS}
    assert recorded == OPERATORS - {"copy_entries"}
