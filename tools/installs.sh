#!/usr/bin/env bash
# Installs csakit in every way that the manual names, into a fresh environment outside the checkout, and runs it.
#
#   tools/installs.sh FOLDER    the folder holds the wheel and the sdist; `make installs` builds them and calls this
#
# The git installs take the last commit. Without ccache, each install from source compiles everything again.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
release=$(realpath "$1")
uv=$root/.venv/bin/uv
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# A user has neither the checkout's tools nor its settings.
PATH=$scratch/env/bin:${PATH//"$root/.venv/bin:"/}
unset CSAKIT_CUDA CSAKIT_PORTABLE_ARCHITECTURES PYTHONPATH
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch VIRTUAL_ENV=$scratch/env

# try cuda|cpu [options of csakit run]
try() {
  python "$root/tools/check_install.py" "$1"
  csakit run "${@:2}"
}

from_source() {
  "$uv" pip uninstall --quiet csakit
  "$root/.venv/bin/pip" --python env/bin/python install --quiet --no-cache-dir "$1"
}

echo "== The wheel, with the newest apache-tvm-ffi"
"$uv" venv --quiet --python "$root/.venv/bin/python" env
"$uv" pip install --quiet --upgrade-package apache-tvm-ffi "$release"/*.whl
try cuda

echo "== The wheel, with the oldest"
"$uv" pip install --quiet apache-tvm-ffi==0.1.11
try cuda --ratio 4 --context 200

# For "without nvcc", CMake ignores the folders that hold one. The sdist keeps the oldest tvm-ffi, and git the newest.
hidden=$({ type -ap nvcc || true; echo "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; } | xargs dirname | paste -sd ';')
for source in "$release"/*.tar.gz "git+file://$root@$(git -C "$root" rev-parse HEAD)"; do
  echo "== $source, with nvcc"
  from_source "$source"
  try cuda --ratio 4 --context 200

  echo "== $source, without nvcc"
  CMAKE_ARGS="-DCMAKE_IGNORE_PATH='$hidden;/usr/local/cuda/bin'" from_source "$source"
  try cpu --ratio 4 --context 200
  "$uv" pip install --quiet --upgrade-package apache-tvm-ffi apache-tvm-ffi
done
