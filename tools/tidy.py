"""Runs clang-tidy on every C++ and CUDA source of a configured build: python tools/tidy.py BUILD_FOLDER."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def flags_for(entry: dict[str, str]) -> list[str]:
    """The part of a compile command that clang needs. nvcc's own options mean nothing to it."""
    compiler, *words = shlex.split(entry["command"])
    flags = ["-std=c++20", *(word for word in words if word.startswith(("-D", "-I", "-march")))]
    flags += [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]
    if not entry["file"].endswith(".cu"):
        return flags
    toolkit = Path(compiler).resolve().parents[1]
    cuda = [
        "-xcuda",
        "-D__CUDACC_VER_MAJOR__=13",
        "--cuda-host-only",
        "--cuda-gpu-arch=sm_90a",
        f"--cuda-path={toolkit}",
    ]
    return [*flags, *cuda, f"-isystem{toolkit}/include/cccl", "-Wno-unknown-cuda-version"]


def passes(entry: dict[str, str]) -> bool:
    command = ["clang-tidy", "--quiet", entry["file"], "--", *flags_for(entry)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    # A file that several back ends compile is read once, as the last of them sees it.
    entries = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, entries.values())).count(False)
    print(f"clang-tidy: {len(entries)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
