{{- if and .Values.discovery.enabled .Values.rbac.create }}
{{- $kind := .Values.discovery.allNamespaces | ternary "ClusterRole" "Role" }}
{{- /* Releases of one name in two namespaces may watch the same pods. */}}
{{- $name := printf "%s:%s" .Release.Namespace (include "herder.name" .) }}
{{- $metadata := dict "name" $name "labels" (include "herder.labels" . | fromYaml) }}
{{- if not .Values.discovery.allNamespaces }}
{{- $_ := set $metadata "namespace" (include "herder.watchedNamespace" .) }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "herder.serviceAccount" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
