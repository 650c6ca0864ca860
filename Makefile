# Every target does its own set-up, into .venv. CSAKIT_CUDA=OFF skips the CUDA paths.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
export PATH := $(BIN):$(PATH)

# Without a CUDA toolkit, take nvcc from PyPI if there is a GPU or CUDA was asked for.
export CSAKIT_CUDA ?= AUTO
ifeq ($(CSAKIT_CUDA),OFF)
else ifneq ($(shell command -v nvcc)$(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc),)
else ifneq ($(filter ON,$(CSAKIT_CUDA))$(shell command -v nvidia-smi),)
export CUDA_HOME := $(CURDIR)/.venv/nvcc/nvidia/cu13
NVCC := .venv/nvcc/installed
endif

# The oldest and the newest transformers. The test group has one in between, whose dependencies bring a pytest plugin
# that does not load beside the oldest.
RELEASES := transformers-oldest transformers-newest
CXX_FILES = $(shell find bindings examples include src tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build run test sanitize example lint format gpu-kit clean

build: .venv/group-build $(NVCC)
	$(INSTALL) --no-build-isolation --reinstall-package csakit --editable . \
	  -C cmake.define.CSAKIT_WERROR=$(if $(CI),ON,OFF) -C cmake.define.CSAKIT_TESTS=$(if $(NATIVE_TESTS),ON,OFF)

run: build
	csakit run $(ARGS)

test lint: NATIVE_TESTS := 1

test: .venv/group-test .venv/sglang/installed $(RELEASES:%=.venv/%/installed) build
	ctest --test-dir build/python --output-on-failure --no-tests=ignore
	pytest $(ARGS)
	$(if $(ARGS),,for release in $(RELEASES); do \
	  PYTHONPATH=.venv/$$release PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q tests/models || exit; done)

# The library goes into a folder of its own, which comes first on Python's path.
sanitize: .venv/group-test .venv/group-build
	CSAKIT_CUDA=OFF $(INSTALL) --no-build-isolation --no-deps --reinstall --target .venv/sanitized . \
	  -C build-dir=build/sanitized -C cmake.define.CSAKIT_SANITIZE=ON -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=.venv/sanitized pytest -q --capture=sys -m sanitize $(ARGS)

example: .venv/group-build
	cmake -G Ninja -B build/library -DCSAKIT_CUDA=OFF
	cmake --build build/library
	cmake --install build/library --prefix build/prefix
	cmake -G Ninja -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix
	cmake --build build/example
	build/example/needle

lint: .venv/group-lint .venv/group-test build
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	python tools/tidy.py build/python
	clang-tidy --quiet examples/cpp/*.cc -- -std=c++20 -Iinclude

format: .venv/group-lint
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

# A folder to copy to a GPU host, where `sh test.sh` runs the suite. The portable path is PTX only, so that a Hopper
# GPU really runs its Ampere branches.
gpu-kit: .venv/group-build $(NVCC)
	rm -rf dist/gpu-kit
	CSAKIT_CUDA=ON CSAKIT_PORTABLE_ARCHITECTURES=80-virtual uv build --quiet --wheel --no-build-isolation \
	  --python $(BIN)/python -C build-dir=build/gpu-kit --out-dir dist/gpu-kit
	pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --dest dist/gpu-kit apache-tvm-ffi==0.1.11
	cp -r tests docs README.md pyproject.toml tools/test.sh tools/time_transformers.py dist/gpu-kit

clean:
	rm -rf build dist

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0

.venv/group-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group $*
	touch $@

# In a folder of its own, because torch pins other versions of the same packages.
.venv/nvcc/installed: | $(BIN)/uv
	$(INSTALL) --target .venv/nvcc --group nvcc
	touch $@

.venv/transformers-%/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --target $(@D) --group transformers-$*
	touch $@

# In a folder that only the plugin's tests put on their path, so that nothing else takes it for a working SGLang.
.venv/sglang/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --target .venv/sglang --group sglang-imports
	$(INSTALL) --target .venv/sglang --group sglang --no-deps
	touch $@
