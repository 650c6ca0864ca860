"""A test that takes `server` runs in a process of its own, because SGLang's loader patches for good.

Those processes are forked from one that has imported SGLang, which is slow, but has not loaded its plugins.
"""

import inspect
import multiprocessing
import multiprocessing.forkserver
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest

_SERVER = "tests.plugin.server"


@pytest.fixture(scope="session")
def sglang_folder():
    folder = Path(sys.prefix, "sglang")
    if not (folder / "sglang").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no SGLang in {folder}; `make test` installs it")
    return folder


@pytest.fixture(scope="session")
def server(sglang_folder, pytestconfig):
    """In the test's own process, the module server.py."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_SERVER])
    with pytest.MonkeyPatch.context() as patch:
        for folder in (pytestconfig.rootpath, sglang_folder):
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        # Neither OpenMP's threads nor CUDA survive a fork.
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.delenv("SGLANG_PLUGINS", raising=False)
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, given = pyfuncitem.obj, pyfuncitem.funcargs
    if "server" not in given:
        return None
    arguments = {name: given[name] for name in inspect.signature(test).parameters if name != "server"}
    with ProcessPoolExecutor(1, given["server"]) as process:
        process.submit(_run, given["sglang_folder"], test, arguments).result(timeout=600)
    return True


def _run(folder, test, arguments):
    sys.path.insert(0, str(folder))
    test(server=import_module(_SERVER), **arguments)
