#!/bin/sh
# Runs the suite from the folder that `make gpu-kit` makes, with no network and without changing the host's Python.
#
#   sh test.sh [pytest arguments]                   for example: -n 8 -k "sm80 or sm90"
#   sh test.sh --sanitize TOOL [pytest arguments]   the GPU cases marked `sanitize`, under that compute-sanitizer tool
set -eu
cd "$(dirname "$0")"
python=${PYTHON:-python3}

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
"$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --target "$packages" ./*.whl
export PYTHONPATH="$packages${PYTHONPATH:+:$PYTHONPATH}"
export PATH="$packages/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin"

if [ "${1:-}" = --sanitize ]; then
  tool=${2:?--sanitize needs a tool: memcheck, racecheck, synccheck or initcheck}
  shift 2
  # Without torch's caching allocator every tensor is an allocation of its own, whose bounds the tool knows.
  # Synccheck counts too few barriers for top-k's clusters by itself.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 99 --target-processes all \
    --num-cuda-barriers 512 --kernel-name kns=csakit "$python" -m pytest -m sanitize -k "sm80 or sm90" "$@"
else
  "$python" -m pytest "$@"
fi
