# Every target does its own set-up, into .venv. CSAKIT_CUDA=OFF skips the CUDA paths.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
export PATH := $(BIN):$(PATH)

# Without a CUDA toolkit, take nvcc from PyPI if there is a GPU or CUDA was asked for.
export CSAKIT_CUDA ?= AUTO
ifeq ($(CSAKIT_CUDA),OFF)
else ifneq ($(shell command -v nvcc)$(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc),)
else ifneq ($(filter ON wheel installs gpu-kit,$(CSAKIT_CUDA) $(MAKECMDGOALS))$(shell command -v nvidia-smi),)
export CUDA_HOME := $(CURDIR)/.venv/nvcc/nvidia/cu13
NVCC := .venv/nvcc/installed
endif

# Work in the checkout compiles the portable CUDA path for one architecture, which drivers translate for later ones.
export CSAKIT_PORTABLE_ARCHITECTURES ?= 80
export CSAKIT_WERROR ?= $(if $(CI),ON,OFF)

# The targets build the same sources in several folders. With ccache, each is compiled once.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR := $(CURDIR)
endif

# The oldest and the newest transformers. The test group has one in between, whose dependencies bring a pytest plugin
# that does not load beside the oldest.
RELEASES := transformers-oldest transformers-newest
CXX_FILES = $(shell find bindings examples include src tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build run test sanitize example aarch64 wheel installs lint format gpu-kit clean

build: .venv/group-build $(NVCC)
	$(INSTALL) --no-build-isolation --reinstall-package csakit --editable . \
	  -C cmake.define.CSAKIT_TESTS=$(if $(NATIVE_TESTS),ON,OFF)

run: build
	csakit run $(ARGS)

test: NATIVE_TESTS := 1

test: .venv/group-test .venv/sglang/installed $(RELEASES:%=.venv/%/installed) build
	ctest --test-dir build/python --output-on-failure --no-tests=ignore
	pytest $(ARGS)
	$(if $(ARGS),,for release in $(RELEASES); do \
	  PYTHONPATH=.venv/$$release PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q tests/models || exit; done)

# The library goes into a folder of its own, which comes first on Python's path.
sanitize: .venv/group-test .venv/group-build
	CSAKIT_CUDA=OFF CSAKIT_WERROR=OFF $(INSTALL) --no-build-isolation --no-deps --reinstall --target .venv/sanitized . \
	  -C build-dir=build/sanitized -C cmake.define.CSAKIT_SANITIZE=ON -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=.venv/sanitized pytest -q --capture=sys -m sanitize --cases 2 $(ARGS)

# Installs the C++ library in the folder $(1), and builds the example against it. $(2) are CMake's options for both.
define build_example
cmake -G Ninja -B $(1) -DCSAKIT_CUDA=OFF -DCSAKIT_WERROR=$(CSAKIT_WERROR) $(2)
cmake --build $(1)
cmake --install $(1) --prefix $(1)/prefix
cmake -G Ninja -S examples/cpp -B $(1)/example -DCMAKE_PREFIX_PATH=$(CURDIR)/$(1)/prefix $(2)
cmake --build $(1)/example
endef

# Under the name that Python's build gives the compiler, so that ccache serves both.
example: export CXX := $(CXX)
example: .venv/group-build
	$(call build_example,build/library)
	build/library/example/needle

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
aarch64: .venv/group-build
	$(call build_example,build/aarch64,--toolchain $(CURDIR)/cmake/aarch64.cmake)
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/example/needle

# The release: an sdist, and the wheel built from it. torch has loaded libgomp, whose threads the two then share.
wheel: .venv/group-wheel $(NVCC)
	rm -rf dist/release build/release && mkdir -p build/release
	uv build --quiet --sdist --python $(BIN)/python --out-dir dist/release
	CSAKIT_CUDA=ON CSAKIT_PORTABLE_ARCHITECTURES=release TMPDIR=$(CURDIR)/build/release \
	  pip wheel --verbose --no-deps --no-cache-dir --wheel-dir build/release dist/release/*.tar.gz
	auditwheel repair --exclude libgomp.so.1 --exclude libtvm_ffi.so --wheel-dir dist/release build/release/*.whl
	python tools/check_wheel.py dist/release/*.whl

installs: wheel
	tools/installs.sh dist/release

# clang-tidy needs the compile commands, but nothing compiled.
lint: .venv/group-lint .venv/group-test .venv/group-build $(NVCC)
	$(INSTALL) --requirements pyproject.toml
	cmake -G Ninja -B build/lint --fresh --log-level=WARNING -DSKBUILD=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -DCSAKIT_CUDA=$(CSAKIT_CUDA) -DCSAKIT_TESTS=ON
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	python tools/tidy.py build/lint
	clang-tidy --quiet examples/cpp/*.cc -- -std=c++20 -Iinclude

format: .venv/group-lint
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

# A folder to copy to a GPU host, where `sh test.sh` runs the suite. The portable path is PTX only, so that a Hopper
# GPU really runs its Ampere branches, or with PTX=89 those of Ada and Blackwell.
gpu-kit: PTX := 80
gpu-kit: .venv/group-build $(NVCC)
	rm -rf dist/gpu-kit
	CSAKIT_CUDA=ON CSAKIT_PORTABLE_ARCHITECTURES=$(PTX)-virtual uv build --quiet --wheel --no-build-isolation \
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
