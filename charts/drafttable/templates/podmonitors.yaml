{{- if .Values.monitoring.podMonitors.enabled }}
{{- $labels := merge (include "drafttable.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "drafttable.name" . }}-operator
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "drafttable.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.podMonitors.interval }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "drafttable.name" . }}-sidecars
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- if .Values.clusterWide }}
    any: true
    {{- else }}
    matchNames: {{ include "drafttable.namespaces" . }}
    {{- end }}
  selector:
    matchExpressions:
      - {key: drafttable.dev/injected, operator: Exists}
  podMetricsEndpoints:
    - port: drafttable
      interval: {{ .Values.monitoring.podMonitors.interval }}
      # The two labels by which the operator's own series name a DraftTable.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: target_namespace}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_drafttable_dev_injected], targetLabel: drafttable}
{{- end }}
