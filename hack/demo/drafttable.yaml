apiVersion: drafttable.dev/v1alpha1
kind: DraftTable
metadata:
  name: smol
spec:
  targetRef: {kind: Deployment, name: optimized-baseline-cpu-vllm-decode}
  speculative: {method: ngram, prompt_lookup_min: 2, prompt_lookup_max: 4, num_speculative_tokens: 3}
  prompts:
    configMapKeyRef: {name: sample-prompts, key: prompts.jsonl}
  # A CPU makes a few steps a second where a GPU makes a hundred, so everything here is scaled down.
  tuning:
    sampling: {temperature: 0, maxTokens: 48}
    verify: false
    allowNoise: true
  adaptation: {windowSteps: 25, priorWeight: 40, exploreEvery: 10}
