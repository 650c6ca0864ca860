"""The manual's examples run, its links lead somewhere, and its references match the code."""

import inspect
import os
import re
import subprocess
from importlib.metadata import distribution

import pytest
import torch

import csakit
from tests.manual import PAGES, ROOT, blocks

# A kit for a GPU host has the pages, but not the sources.
in_a_checkout = pytest.mark.skipif(not (ROOT / "include").exists(), reason="not a checkout")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page):
    """A page's blocks share their names, as a reader would take them."""
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)


@in_a_checkout
def test_cpp_example(tmp_path):
    (source,) = blocks("cpp.md", "cpp")
    library, program = distribution("csakit").locate_file("csakit/lib"), tmp_path / "example"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT}/include", "-xc++", "-", "-o", program]
    subprocess.run([*command, f"-L{library}", f"-Wl,-rpath,{library}", "-lcsakit"], input=source, text=True, check=True)
    assert subprocess.run([program], check=False).returncode == 0


@in_a_checkout
@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), f"there is no {file}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def test_the_python_reference_has_every_name_and_its_parameters():
    listed = dict(re.findall(r"^(\w+)(\(.*?\))$", "".join(blocks("reference.md", "py")), re.DOTALL | re.MULTILINE))
    for name, signature in listed.items():
        names = {"torch": torch}
        exec(f"def stated{signature}: ...", names)
        assert parameters(names["stated"]) == parameters(getattr(csakit, name)), name
    functions = {name for name in csakit.__all__ if inspect.isfunction(getattr(csakit, name))}
    assert functions <= set(listed)
    assert set(csakit.__all__) <= {*listed, *re.findall(r"`(\w+)`", PAGES["reference.md"].read_text())}


@in_a_checkout
def test_the_cpp_reference_has_every_operator():
    headers = "".join(header.read_text() for header in ROOT.glob("include/csakit/*.h"))
    operators = set(re.findall(r"void run\(const (\w+)&", headers))
    assert "Topk" in operators
    assert operators <= set(re.findall(r"`(\w+)`", PAGES["cpp.md"].read_text()))
