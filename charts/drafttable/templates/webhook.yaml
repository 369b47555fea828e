# Empty here. The operator puts its certificate in, and the matching CA bundle into the webhook below.
apiVersion: v1
kind: Secret
metadata: {{- include "drafttable.metadata" . | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "drafttable.metadata" . | nindent 2 }}
spec:
  selector: {{- include "drafttable.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "drafttable.globalName" . }}
  labels: {{- include "drafttable.labels" . | nindent 4 }}
webhooks:
  - name: pods.drafttable.dev
    admissionReviewVersions: [v1]
    # Serving comes first: without us a pod starts as it was written, and the status says that it was missed.
    failurePolicy: Ignore
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    sideEffects: NoneOnDryRun
    clientConfig:
      service: {name: {{ include "drafttable.name" . }}, namespace: {{ quote .Release.Namespace }}, path: /inject}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          {{- if .Values.clusterWide }}
          operator: NotIn
          values: [kube-system]
          {{- else }}
          operator: In
          values: {{ include "drafttable.namespaces" . }}
          {{- end }}
    objectSelector:
      matchExpressions:
        - {key: drafttable.dev/owner, operator: DoesNotExist}
        - {key: app.kubernetes.io/name, operator: NotIn, values: [drafttable]}
