"""The drop-ins' parameters are the originals'. Their sources are parsed, not imported, so this needs no GPU."""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest

from csakit.dropin import deep_gemm, dsv4, kpool

SGLANG_FILES = [
    *(f"attention/dsv4/{name}.py" for name in ("attn", "compress", "dequant_k_cache", "norm_rope", "topk")),
    "attention/dsa/kpool_topk_transform.py",
    "activation/silu_and_mul_clamp.py",
    "gemm/bf16_fp32.py",
    "kvcache/hisparse.py",
    "moe/dsv4.py",
]


def definitions(package, files):
    """The functions, classes and constants of some of a package's files, by name."""
    spec = find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed")
    found = {}
    for file in files:
        pending = ast.parse((Path(spec.origin).parent / file).read_text()).body
        for node in pending:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found[node.name] = node
            elif isinstance(node, ast.Assign):
                found[ast.unparse(node.targets[0])] = node.value
            elif isinstance(node, ast.Try | ast.If):
                pending += node.body
    return found


@pytest.fixture(scope="module")
def sglang():
    return definitions("sglang", [f"kernels/ops/{file}" for file in SGLANG_FILES])


def value_of(default):
    if default is None:
        return inspect.Parameter.empty
    # The layouts are an enum of strings, each equal to its name in lower case.
    return "v4" if ast.unparse(default) == "KVLayout.V4" else ast.literal_eval(default)


def theirs(function):
    """Each parameter's name, whether it is a keyword only, and its default."""
    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    parameters = zip(given.args + given.kwonlyargs, defaults, strict=True)
    return [(each.arg, each in given.kwonlyargs, value_of(default)) for each, default in parameters]


def ours(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind == each.KEYWORD_ONLY, each.default) for each in parameters]


@pytest.mark.parametrize("name", dsv4.__all__)
def test_sglang(sglang, name):
    original, replacement = sglang[name], getattr(dsv4, name)
    if isinstance(original, ast.FunctionDef):
        assert ours(replacement) == theirs(original)
        return
    fields = [node for node in original.body if isinstance(node, ast.AnnAssign)]
    assert ours(replacement) == [(field.target.id, False, value_of(field.value)) for field in fields]
    for method in (node for node in original.body if isinstance(node, ast.FunctionDef)):
        member = getattr(replacement, method.name)
        assert ours(getattr(member, "fget", member)) == theirs(method), method.name


def test_kpool_differs_by_the_first_name_of_the_pool_size(sglang):
    wanted = theirs(sglang["fast_kpool_topk_transform_fused"])
    wanted[2] = ("pool_size", *wanted[2][1:])
    assert ours(kpool.fast_kpool_topk_transform_fused) == wanted
    assert value_of(sglang["SUPPORTED_GROUP_TOPK"]) == kpool.SUPPORTED_GROUP_TOPK


@pytest.mark.parametrize("name", deep_gemm.__all__)
def test_deep_gemm(name):
    original = definitions("deep_gemm", ["__init__.py"]).get(name)
    if not isinstance(original, ast.FunctionDef):
        pytest.skip(f"this DeepGEMM has no {name} in Python")
    wanted, got = theirs(original), ours(getattr(deep_gemm, name))
    if ("ks", False, inspect.Parameter.empty) in wanted:
        # SGLang's build of DeepGEMM shortens two names and turns `clean_logits` off. csakit follows DeepGEMM's own.
        wanted[3:6] = [("cu_seq_len_k_start", *wanted[3][1:]), ("cu_seq_len_k_end", *wanted[4][1:]), got[5]]
        assert got[5] == ("clean_logits", False, True)
    assert got == wanted
