# For a cluster with no GPU to spare. No Job runs: the replicas learn from live traffic.
apiVersion: drafttable.dev/v1alpha1
kind: DraftTable
metadata:
  name: qwen3-32b
  namespace: llm-d-optimized-baseline
spec:
  targetRef: {kind: Deployment, name: optimized-baseline-nvidia-gpu-vllm-decode}
  speculative: {method: eagle3, model: RedHatAI/Qwen3-32B-speculator.eagle3, num_speculative_tokens: 3}
  tuning: {policy: Never}
  # Evicts one pod at a time, so each replacement gets the GPUs of the pod before it.
  rollout: Automatic
