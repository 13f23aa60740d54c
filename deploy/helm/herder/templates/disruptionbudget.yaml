{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "herder.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A gateway with no workers is unready, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "herder.selectorLabels" . | nindent 6 }}
{{- end }}
