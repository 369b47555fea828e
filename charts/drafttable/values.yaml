image:
  # The image of the operator, the sidecar and the init container. `make image` builds it.
  repository: drafttable
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of pull Secrets. They are added to the model's pods too, so each watched namespace needs them.
  pullSecrets: []

# The namespaces whose DraftTables the operator serves. Default: only its own.
watchNamespaces: []
# Serve all namespaces instead, with cluster-wide rights.
clusterWide: false

crds:
  # Turn this off for every release but one when a cluster has several.
  install: true

operator:
  # How many tuning Jobs may exist at once. Each holds as many GPUs as one replica.
  maxConcurrentJobs: 1
  # Seconds between looks at the sidecars.
  pollSeconds: 10
  # The least seconds between two writes of what one DraftTable's replicas have learned.
  mergeSeconds: 60
  # Seconds between checks of the watches and the certificate. Liveness fails after three bad ones.
  auditSeconds: 30
  # DEBUG, INFO, WARNING or ERROR.
  logLevel: INFO
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "1", memory: 512Mi}
  # Placement and extras for the operator's own pod.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}

sidecar:
  # For the sidecar and the init container. Keep requests equal to limits, or a Guaranteed pod stops being one.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {cpu: 100m, memory: 128Mi}

webhook:
  # How long a new pod waits for the webhook before it starts without the plugin.
  timeoutSeconds: 3

networkPolicy:
  # For namespaces that deny traffic by default: lets the operator reach the sidecars, and the API server the
  # webhook. Do not turn it on elsewhere: a pod that any policy selects accepts only what policies allow.
  enabled: false
  # Further peers that may reach the sidecars' and the operator's metrics, such as Prometheus.
  metricsFrom: []
