"""Checks the csakit that this Python has installed: python tools/check_install.py cuda|cpu, for the kind of build."""

import sys
from importlib.metadata import version
from pathlib import Path

import csakit

ABSENT_GPU = 99


def refusal() -> str:
    try:
        return f"it takes the path {csakit.backend(ABSENT_GPU)}"
    except RuntimeError as error:
        return str(error)


def main(kind: str) -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("csakit", "apache-tvm-ffi", "torch")))
    assert Path(csakit.__file__).is_relative_to(sys.prefix), f"csakit comes from {csakit.__file__}"

    print(reason := refusal())
    causes = {"cuda": ["no NVIDIA driver", "no CUDA-capable device", "invalid device"], "cpu": ["built without CUDA"]}
    assert reason.startswith(f"csakit cannot use GPU {ABSENT_GPU}: ")
    assert any(cause in reason for cause in causes[kind]), f"this is no {kind} build"

    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    runtimes = {path for path in mapped if "libgomp" in path}
    assert len(runtimes) == 1, f"csakit and torch must share their threads, but have {runtimes}"


if __name__ == "__main__":
    main(sys.argv[1])
