#!/usr/bin/env bash
# Checks and times the GPU paths, with no network and no data. Logs and JSON go to $OUT (default: results).
# Usage: benchmarks/gpu.sh [tests] [cuda] [tensorrt] [kernels] [sanitize]     By default, all of them.
# Compiled kernels are cached, so a machine with a time limit can take one step a call.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-results} bundles=${BUNDLES:-bundles} status=0
mkdir -p "$out"

bench() { # NAME BACKEND [EXPORT OPTION]
  [ -d "$bundles/$1" ] ||
    python -m edge.export --model vqa_relation --random-weights --target gpu --out "$bundles/$1" "${@:3}"
  python -m edge bench "$bundles/$1" --backend "$2" --json | tee "$out/$1-$2.json"
}

sanitize() { # TOOL
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name regex='decode|tiled|relations' \
    python -m pytest -q -m gpu tests/test_cpp_kernels.py -k 'not graph_replay'
}

python -m edge.cpp_ext build || status=1
for step in ${*:-tests cuda tensorrt kernels sanitize}; do
  case $step in
    tests) python -m pytest -m gpu --tb=short ;;
    cuda) bench random-int8 cuda --int8 ;;
    tensorrt) bench random-fp16 tensorrt && bench random-int8 tensorrt --int8 ;;
    kernels) python -m benchmarks.kernels ;;
    sanitize) sanitize memcheck && sanitize racecheck ;;
    *) echo "unknown step: $step" && false ;;
  esac 2>&1 | tee "$out/$step.log" | tail -n 40 || status=1
done
exit $status
