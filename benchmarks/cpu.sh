#!/bin/bash
# Runs a drafttable command on real vLLM on the CPU, with the published run's model, drafter and prompts:
#   benchmarks/cpu.sh bench --out cpu.json
set -euo pipefail
cd "$(dirname "$0")/.."
exec .venv/bin/drafttable "$@" --prompts hack/demo/prompts.jsonl --temperature 0 --max-tokens 48 \
  --speculative '{"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4, "num_speculative_tokens": 3}' \
  -- hack/cpu-vllm/vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8471 \
  --dtype float32 --enforce-eager --compilation-config '{"custom_ops": ["none"]}' \
  --max-model-len 1024 --max-num-seqs 4 --block-size 32 --kv-cache-memory-bytes 536870912
