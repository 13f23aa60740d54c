apiVersion: v1
kind: Service
metadata: {{- include "herder.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "herder.selectorLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
---
# Metrics name the workers and need no key, so they stay off a Service that may face outward.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "herder.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "herder.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "herder.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int .Values.ports.metrics }}, targetPort: metrics}
