#!/bin/bash
# Makes and publishes the CPU runs of docs/benchmarks.md: real vLLM with the tiny models, on the pretend device.
#   benchmarks/cpu.sh [VERSION...]    default: 0.35.0 and 0.31.0
# Each version takes about 31 minutes, and the machine should have nothing else to do.
# The same call resumes. To measure again, delete .cache/bench.
set -euo pipefail
. "$(dirname "$0")/../hack/cpu-vllm/tiny.sh"
cd "$ROOT"

# bench NAME [FLAG...]. An answer of 64 tokens is one lap of the tiny language, so all have the same acceptance.
# The loads are one for each range of the true table, and the last keeps a queue: the server runs 8 requests at once.
bench() {
  .venv/bin/drafttable bench --out "$CACHE/bench/$1.json" --speculative "$TINY_DRAFTER" --prompts "$TINY_FAMILIAR" \
    --temperature 0 --max-tokens 64 --loads 1,6,10 "${@:2}" -- hack/cpu-vllm/tiny-vllm --port 8471
  .venv/bin/python benchmarks/publish.py "$CACHE/bench/$1.json"
}

[ $# -gt 0 ] || set -- 0.35.0 0.31.0
export VLLM_VERSION
for VLLM_VERSION in "$@"; do
  bench "cpu-${VLLM_VERSION%.*}" --policies drafttable,drafttable-no-profile,fixed,fixed1-plain \
    --repeats 7 --seconds 3 --warm-up 20
done
for VLLM_VERSION in "$@"; do
  bench "cpu-${VLLM_VERSION%.*}-scenarios" --profile "$CACHE/bench/cpu-${VLLM_VERSION%.*}.json" \
    --scenarios jumping,poisson,bursty,mistuned,switch,long --policies drafttable,fixed1,fixed2,fixed3 \
    --repeats 1 --seconds 3 --warm-up 4 --recover-seconds 15 --long-tokens 96 --switch-prompts "$TINY_UNFAMILIAR"
done
# Where DraftTable tries other lengths, only a longer run gives a narrow interval. Lengths 0 and 3 are far behind there.
for VLLM_VERSION in "$@"; do
  bench "cpu-${VLLM_VERSION%.*}-longer" --profile "$CACHE/bench/cpu-${VLLM_VERSION%.*}.json" --loads 6,10 \
    --policies drafttable,drafttable-no-profile,fixed1,fixed2 --repeats 10 --seconds 4 --warm-up 40
done
