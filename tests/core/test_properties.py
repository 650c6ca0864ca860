"""The property tests catch each kind of fault that they look for."""

import pytest
import torch

import csakit
from tests.core.calls import Call, record
from tests.core.placement import Placer
from tests.core.properties import Draw, expect_harmless


def _after(tensor):
    return tensor.as_strided([1], [1], tensor[-1:].storage_offset() + tensor.shape[-1] ** (tensor.dim() - 1))


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda ids, count: _after(ids).fill_(-1), "around ids"),
        (lambda ids, count: count.zero_(), "count, of shape"),
        (lambda ids, count: ids.copy_(_after(count)), "between zeros against between NaN"),
        (lambda ids, count: (ids.zero_(), csakit.mask_routes(ids.float(), 0)), "ids, of shape"),
    ],
    ids=["writes outside", "changes an input", "reads outside", "writes before refusing"],
)
def test_the_property_tests_notice_an_operator_that(fault, complaint):
    call, cpu = record("mask_routes", torch.device("cpu")), torch.device("cpu")
    fault._schema = call.operator._schema
    with pytest.raises(AssertionError, match=complaint):
        expect_harmless("mask_routes", Call(fault, call.tensors), Placer(Draw(0), cpu), cpu)
