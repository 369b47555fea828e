apiVersion: drafttable.dev/v1alpha1
kind: DraftTable
metadata:
  name: tiny
spec:
  targetRef: {kind: Deployment, name: optimized-baseline-cpu-vllm-decode}
  speculative: {method: eagle3, model: /opt/tiny/drafter, num_speculative_tokens: 3}
  prompts:
    configMapKeyRef: {name: sample-prompts, key: prompts.jsonl}
  tuning:
    sampling: {temperature: 0, maxTokens: 64}
  # The pretend device makes a dozen steps a second where a GPU makes a hundred, so these are a tenth of the defaults.
  adaptation: {windowSteps: 50, priorWeight: 200}
