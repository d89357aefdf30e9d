#!/usr/bin/env bash
# Runs the tests, compute-sanitizer and the benchmark on a GPU. It needs no network.
# tests/gpu.sh PYTHON, where that has Oarlock, its test tools, and CUDA builds of JAX and PyTorch.
# A step that fails does not stop the others, because time on a card is scarce.
set -uo pipefail
python=${1:?must name a Python}
cd "$(dirname "$0")/.."
unset JAX_PLATFORMS
failed=()

step() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
  echo "== $1 ended after $SECONDS s in all"
}

"$python" -m oarlock devices
"$python" -c 'from oarlock.embedding import kernels; kernels.select("cuda")' || exit

pytest=("$python" -m pytest -q --backend gpu --auto-takes-cuda -k "not native and not reversed")
step tests env XLA_PYTHON_CLIENT_PREALLOCATE=false \
  "${pytest[@]}" -n auto --maxprocesses 12 --dist worksteal tests/embedding tests/optim tests/training

# With the platform's allocator each array is an allocation of its own, so an overrun shows. XLA
# makes calls that it expects to fail, so failed calls are not reported.
for tool in memcheck synccheck; do
  step "$tool" env XLA_PYTHON_CLIENT_ALLOCATOR=platform \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
    --kernel-name kns=oarlock "${pytest[@]}" tests/embedding/kernels
done

step benchmark env XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 "$python" benchmarks/on_gpu.py

if [ ${#failed[@]} -gt 0 ]; then
  echo "Failed: ${failed[*]}"
  exit 1
fi
