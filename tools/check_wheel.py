"""Checks a release wheel from its contents: python tools/check_wheel.py WHEEL. It needs no GPU."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

MOST_BYTES = 40_000_000
FILES = ["csakit/lib/libcsakit.so", "csakit/lib/libcsakit_ffi.so", "csakit/py.typed"]
PORTABLE = ["sm_80", "sm_89", "sm_100", "sm_120"]
HOPPER = "sm_90a"
PTX = "sm_89"
SYSTEM_LIBRARIES = {"ld-linux-x86-64", "ld-linux-aarch64", "libc", "libm", "libgcc_s", "libstdc++", "libgomp"}
MOST_STACK_BYTES = 256
"""Of a thread's local memory, which is where spilled registers go."""

Kernels = dict[str, dict[str, dict[str, int]]]
"""For each architecture, each kernel's use of resources."""


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True).stdout


def cuobjdump(option: str, library: Path) -> str:
    return output_of(distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin/cuobjdump"), option, library)


def read_kernels(library: Path) -> Kernels:
    kernels: Kernels = defaultdict(dict)
    for section in cuobjdump("--dump-resource-usage", library).split("arch = ")[1:]:
        for name, usage in re.findall(r"Function (\S+):\n(.*)", section):
            kernels[section.split()[0]][name] = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
    return kernels


def gpu_faults(library: Path) -> Iterator[str]:
    kernels = read_kernels(library)
    if set(kernels) != {*PORTABLE, HOPPER}:
        yield f"it has code for {sorted(kernels)}, rather than {[*PORTABLE, HOPPER]}"
    for architecture, usages in kernels.items():
        stacks = {name: usage["STACK"] for name, usage in usages.items() if usage["STACK"]}
        print(
            f"{architecture}: {len(usages)} kernels,",
            f"{len(stacks)} with local memory, at most {max(stacks.values(), default=0)} bytes a thread",
        )
        for name, size in stacks.items():
            if size > MOST_STACK_BYTES:
                yield f"{name} has {size} bytes of local memory on {architecture}"
    versions = {architecture: set(kernels[architecture]) for architecture in PORTABLE}
    ptx = cuobjdump("--dump-ptx", library)
    if (targets := set(re.findall(r"^\.target (\w+)", ptx, re.MULTILINE))) != {PTX}:
        yield f"it has PTX for {sorted(targets)}, rather than {PTX}"
    versions["PTX"] = set(re.findall(r"\.entry (\w+)", ptx))
    for version, names in versions.items():
        if missing := set.union(*versions.values()) - names:
            yield f"{version} lacks {len(missing)} kernels, such as {min(missing)}"


def link_faults(library: Path) -> Iterator[str]:
    """With no CUDA library among those needed, NVRTC cannot be, and the package imports without a driver."""
    needed = {name.split(".so")[0] for name in output_of("patchelf", "--print-needed", library).split()}
    if foreign := needed - SYSTEM_LIBRARIES - {"libcsakit", "libtvm_ffi"}:
        yield f"{library.name} needs {sorted(foreign)}"
    if (search := output_of("patchelf", "--print-rpath", library).strip()) not in ("", "$ORIGIN"):
        yield f"{library.name} looks for libraries in {search}"


def faults(wheel: Path) -> Iterator[str]:
    size = wheel.stat().st_size
    print(f"{wheel.name}: {size / 1e6:.1f} MB")
    if size >= MOST_BYTES:
        yield f"it has {size} bytes, and the limit is {MOST_BYTES}"
    if "-py3-none-manylinux" not in wheel.name:
        yield "its tag is not py3-none-manylinux"
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        # No C++ or CUDA source among them, so nothing can be compiled at run time.
        others = sorted(name for name in archive.namelist() if not re.search(r"\.py$|/$|\.dist-info/", name))
        if others != FILES:
            yield f"beside Python it holds {others}, rather than {FILES}"
            return
        library, binding = (Path(archive.extract(name, folder)) for name in FILES[:2])
        yield from link_faults(library)
        yield from link_faults(binding)
        yield from gpu_faults(library)


if __name__ == "__main__":
    found = [f"{sys.argv[1]}: {fault}" for fault in faults(Path(sys.argv[1]))]
    sys.exit("\n".join(found) or 0)
