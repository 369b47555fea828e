# Serves a profile that was measured in staging and is kept in git. No Job runs.
#   kubectl -n staging get configmap qwen3-32b-drafttable -o jsonpath='{.data.profile\.json}' > profile.json
#   kubectl -n llm-d-optimized-baseline create configmap qwen3-32b-profile --from-file=profile.json
apiVersion: drafttable.dev/v1alpha1
kind: DraftTable
metadata:
  name: qwen3-32b
  namespace: llm-d-optimized-baseline
spec:
  targetRef: {kind: Deployment, name: optimized-baseline-nvidia-gpu-vllm-decode}
  speculative: {method: eagle3, model: RedHatAI/Qwen3-32B-speculator.eagle3, num_speculative_tokens: 3}
  profileRef: {name: qwen3-32b-profile, key: profile.json}
