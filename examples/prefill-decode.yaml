# Measures the decode role of a DisaggregatedSet and applies nothing. The Job goes through a Kueue queue.
apiVersion: drafttable.dev/v1alpha1
kind: DraftTable
metadata:
  name: decode
  namespace: llm-d-pd-disaggregation
spec:
  targetRef: {kind: DisaggregatedSet, name: pd-disagg-vllm, role: decode}
  speculative: {method: ngram, prompt_lookup_max: 4, num_speculative_tokens: 4}
  mode: Recommend
  prompts:
    persistentVolumeClaim: {claimName: traffic-samples, path: chat/december.jsonl}
  tuning:
    sampling: {temperature: 0.6, maxTokens: 1024}
    loadRange: {min: 16, max: 128}
    labels: {kueue.x-k8s.io/queue-name: batch}
    priorityClassName: low
