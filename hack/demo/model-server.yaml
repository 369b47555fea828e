# A model server in the shape of llm-d's optimized-baseline guide, but small enough for a CPU.
# Like the guide's, it has no speculative flag.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: optimized-baseline-cpu-vllm-decode
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      llm-d.ai/guide: optimized-baseline
      llm-d.ai/role: decode
      llm-d.ai/model: SmolLM2-135M-Instruct
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000680000, seccompProfile: {type: RuntimeDefault}}
      terminationGracePeriodSeconds: 10
      containers:
        - name: modelserver
          image: localhost/cpu-vllm:dev
          imagePullPolicy: IfNotPresent
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --served-model-name=smol
            - --dtype=float32
            - --enforce-eager
            - '--compilation-config={"custom_ops":["none"]}'
            - --max-model-len=1024
            - --max-num-seqs=4
            - --block-size=32
            - --kv-cache-memory-bytes=536870912
          ports:
            - {name: modelserver, containerPort: 8000}
          resources:
            requests: {cpu: 200m, memory: 2Gi}
            limits: {cpu: "2", memory: 6Gi}
          startupProbe: {httpGet: {path: /v1/models, port: modelserver}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /v1/models, port: modelserver}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: modelserver}, timeoutSeconds: 5}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
