# A model server in the shape of llm-d's optimized-baseline guide, for trying `drafttable render` with no cluster.
# Deploy the guide itself, not this.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: optimized-baseline-nvidia-gpu-vllm-decode
  namespace: llm-d-optimized-baseline
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      llm-d.ai/guide: optimized-baseline
      llm-d.ai/role: decode
      llm-d.ai/model: Qwen3-32B
      llm-d.ai/accelerator-variant: gpu
      llm-d.ai/accelerator-vendor: nvidia
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      containers:
        - name: modelserver
          image: vllm/vllm-openai:v0.31.0
          command: [vllm, serve]
          args: [Qwen/Qwen3-32B, --tensor-parallel-size=2]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: llm-d-hf-token, key: HF_TOKEN}}
          ports:
            - {name: modelserver, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 96Gi, nvidia.com/gpu: "2"}
            limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
          startupProbe: {httpGet: {path: /v1/models, port: modelserver}, periodSeconds: 30, failureThreshold: 120}
          readinessProbe: {httpGet: {path: /v1/models, port: modelserver}}
          livenessProbe: {httpGet: {path: /health, port: modelserver}}
          lifecycle: {preStop: {sleep: {seconds: 15}}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: torch-compile-cache, mountPath: /.cache}
            - {name: triton-cache, mountPath: /.triton}
            - {name: vllm-config, mountPath: /.config}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: torch-compile-cache, emptyDir: {}}
        - {name: triton-cache, emptyDir: {}}
        - {name: vllm-config, emptyDir: {}}
