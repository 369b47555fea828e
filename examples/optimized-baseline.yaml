# For llm-d's optimized-baseline guide: Qwen3-32B on NVIDIA GPUs.
apiVersion: drafttable.dev/v1alpha1
kind: DraftTable
metadata:
  name: qwen3-32b
  namespace: llm-d-optimized-baseline
spec:
  targetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: optimized-baseline-nvidia-gpu-vllm-decode
  # The guide has no drafter, so this turns speculation on. 3 is the longest length to consider.
  speculative:
    method: eagle3
    model: RedHatAI/Qwen3-32B-speculator.eagle3
    num_speculative_tokens: 3
  # Tune on your own traffic rather than the built-in prompts:
  #   kubectl -n llm-d-optimized-baseline create configmap sample-prompts --from-file=prompts.jsonl
  # prompts:
  #   configMapKeyRef: {name: sample-prompts, key: prompts.jsonl}
