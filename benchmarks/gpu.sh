#!/usr/bin/env bash
# Checks and times the GPU paths, with no network and no data. Logs and JSON go to $OUT (default: results).
# Usage: benchmarks/gpu.sh [tests] [cuda] [pruned] [tensorrt] [video-cuda] [video-tensorrt] [kernels] [sanitize]
#   [blip-int8] [blip-fp8] [blip-tensorrt] [smolvlm-int8] [smolvlm-fp8] [smolvlm-tensorrt]
#   [nic] [topic] [blank] [rcnn] [feeds] [starts]
# By default it takes every step. `pruned`, `feeds` and `starts` come after `cuda`.
# The tests and the steps on clips need PyAV, and `feeds` needs nvtx.
# Compiled kernels are cached, so a machine with a time limit can take one step a call.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-results} bundles=${BUNDLES:-bundles} status=0
mkdir -p "$out"

bench() { # MODEL NAME BACKEND [EXPORT OPTION]...
  local bundle=$bundles/$1-$2
  [ -d "$bundle" ] || python -m edge.export --model "$1" --random-weights --target gpu --out "$bundle" "${@:4}"
  python -m edge bench "$bundle" --baseline "${baseline:-$bundle}" --backend "$3" ${sizes:-} --json | tee "$out/$1-$2-$3.json"
}

starter_plan() {
  python -c 'import json, sys; print(json.load(sys.stdin)["settings"]["dropped"])' \
    <edge/models/starters/vqa_relation/checkpoint.json
}

sanitize() { # TOOL
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name regex='decode|tiled|relations' \
    python -m pytest -q -m gpu tests/test_cpp_kernels.py -k 'not graph_replay'
}

python -m edge.cpp_ext build || status=1
all=(tests cuda pruned tensorrt video-{cuda,tensorrt} {blip,smolvlm}-{int8,fp8,tensorrt} nic topic blank rcnn feeds starts kernels sanitize)
for step in ${*:-${all[*]}}; do
  case $step in
    tests) python -m pytest -m gpu --tb=short ;;
    cuda) bench vqa_relation int8 cuda --int8 ;;
    pruned) baseline=$bundles/vqa_relation-int8 bench vqa_relation pruned cuda --int8 --set "dropped=$(starter_plan)" ;;
    tensorrt) bench vqa_relation fp16 tensorrt && bench vqa_relation int8 tensorrt --int8 ;;
    video-cuda) bench video_deliberation int8 cuda --int8 ;;
    video-tensorrt) bench video_deliberation fp16 tensorrt ;;
    blip-tensorrt) sizes="--batch-size 1 --batch-size 64" bench vqa_blip int8 tensorrt --int8 ;;
    blip-*8) sizes="--batch-size 1 --batch-size 64" bench vqa_blip "${step#*-}" cuda "--${step#*-}" ;;
    smolvlm-tensorrt) bench video_smolvlm int8 tensorrt --int8 ;;
    smolvlm-*8) bench video_smolvlm "${step#*-}" cuda "--${step#*-}" ;;
    nic | topic) bench "caption_$step" int8 cuda --int8 ;;
    blank) bench blank_fusion int8 cuda --int8 ;;
    rcnn) bench vqa_relation rcnn cuda --int8 --regions faster_rcnn ;;
    feeds) for feed in dali nvidia host; do
      python -m edge profile "$bundles/vqa_relation-int8" examples --backend cuda --feed $feed --no-nsys --trace "$out/$feed.json"
    done ;;
    starts) for backend in cuda cuda tensorrt tensorrt; do
      time python -m edge run "$bundles/vqa_relation-int8" examples/cat.jpg -q "What is this?" --backend $backend
    done ;;
    kernels) python -m benchmarks.kernels ;;
    sanitize) sanitize memcheck && sanitize racecheck ;;
    *) echo "unknown step: $step" && false ;;
  esac 2>&1 | tee "$out/$step.log" | tail -n 40 || status=1
done
exit $status
