# A model server in the shape of llm-d's optimized-baseline guide, but with a tiny model on a pretend device.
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
      llm-d.ai/model: tiny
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
          args:  # The same as in hack/cpu-vllm/tiny-vllm.
            - /opt/tiny/target
            - --served-model-name=tiny
            - --dtype=float32
            - '--compilation-config={"custom_ops":["none"],"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'
            - --max-model-len=512
            - --max-num-seqs=8
            - --max-num-batched-tokens=512
            - --block-size=32
            - --kv-cache-memory-bytes=16777216
          env:
            - {name: PRETEND_DEVICE_LOG, value: /tmp/steps.jsonl}
          ports:
            - {name: modelserver, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 6Gi}
          startupProbe: {httpGet: {path: /v1/models, port: modelserver}, periodSeconds: 1, failureThreshold: 600}
          readinessProbe: {httpGet: {path: /v1/models, port: modelserver}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: modelserver}, timeoutSeconds: 5}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
