{{- /* It needs the job label that our PodMonitor gives, so it cannot be in files/alerts.yaml. */ -}}
{{- define "drafttable.operatorDown" -}}
alert: DraftTableOperatorDown
expr: absent(up{job="{{ .Release.Namespace }}/{{ include "drafttable.name" . }}-operator"} == 1)
for: 10m
labels: {severity: warning}
annotations:
  summary: Prometheus cannot reach DraftTable's operator.
  description: >-
    Running replicas keep their tables, but while the operator is down new pods start without one. See:
    kubectl -n {{ .Release.Namespace }} describe deployment {{ include "drafttable.name" . }}
{{- end -}}

{{- if .Values.monitoring.alerts.enabled }}
{{- $all := (first (.Files.Get "files/alerts.yaml" | fromYaml).groups).rules }}
{{- if .Values.monitoring.podMonitors.enabled }}
{{- $all = append $all (include "drafttable.operatorDown" . | fromYaml) }}
{{- end }}
{{- $rules := list }}
{{- range $all }}
{{- if not (has .alert $.Values.monitoring.alerts.disabled) }}
{{- $rules = append $rules (set . "labels" (mergeOverwrite .labels $.Values.monitoring.alerts.labels)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "drafttable.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "drafttable.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: drafttable
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
