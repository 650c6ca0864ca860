"""Each level uses only the levels below it, and families do not include each other. docs/architecture.md lists them."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / "src").exists(), reason="not a checkout")

# From the lowest. The parts of one level do not use each other.
PYTHON = [["ops"], ["layer", "dropin"], ["integrations"], ["bench", "__init__"], ["cli"], ["__main__"]]
CXX = [["core"], ["formats"], ["cpu", "cuda"], ["attend", "compress", "moe", "select", "token"], ["step"]]


def expect_downward(uses, levels):
    """`uses` holds each file, its part, and a part that it uses."""
    __tracebackhide__ = True
    height = {part: number for number, parts in enumerate(levels) for part in parts}
    assert {part for _, part, _ in uses} <= set(height), "a part has no level"
    assert len({(part, used) for _, part, used in uses}) > len(height)
    assert [f"{file} uses {used}" for file, part, used in uses if used != part and height[used] >= height[part]] == []


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def includes(file):
    return re.findall(r'^\s*#include ["<](.*)[">]', file.read_text(), re.MULTILINE)


def cxx_files(*folders):
    return [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix[1:2] in ("h", "c")]


def test_python_imports():
    package, uses = ROOT / "python/csakit", []
    for file in package.rglob("*.py"):
        for top, part, *_ in (f"{name}.__init__".split(".") for name in imports(file)):
            if top == "csakit":
                owner = file.relative_to(package).parts[0].removesuffix(".py")
                uses.append((file, owner, part if (package / part).is_dir() else "__init__"))
    expect_downward(uses, PYTHON)


def test_cxx_includes():
    """A public header belongs to the family whose name it starts with, or else to the core."""

    def part_of(path):
        folder, name = path.split("/")[-2:]
        family = re.match("[a-z]+", name)[0]
        return folder if folder != "csakit" else family if (ROOT / "src" / family).is_dir() else "core"

    uses = []
    for file in cxx_files("src", "include"):
        ours = [path for path in includes(file) if (ROOT / "src" / path).exists() or (ROOT / "include" / path).exists()]
        uses += [(file, part_of(str(file)), part_of(path)) for path in ours]
    expect_downward(uses, CXX)


def test_users_of_the_library_see_only_its_public_headers():
    for file in cxx_files("include", "bindings", "examples"):
        assert [path for path in includes(file) if (ROOT / "src" / path).exists()] == [], file


def test_the_library_knows_neither_python_nor_torch():
    for file in cxx_files("src", "include"):
        assert [path for path in includes(file) if re.match(r"tvm/|dlpack/|torch/|ATen/|c10/|Python", path)] == [], file


def test_references_share_no_code_with_the_product():
    for file in (ROOT / "tests/reference").glob("*.py"):
        assert [name for name in imports(file) if re.match(r"csakit|tests\.(?!reference)", name)] == [], file
