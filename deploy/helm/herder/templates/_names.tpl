{{/* Short enough for the suffix of the metrics Service. */}}
{{- define "herder.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{- define "herder.serviceAccount" -}}
{{- if .Values.serviceAccount.create -}}
{{- .Values.serviceAccount.name | default (include "herder.name" .) -}}
{{- else -}}
{{- required "serviceAccount.name is required when serviceAccount.create is false" .Values.serviceAccount.name -}}
{{- end -}}
{{- end -}}

{{- define "herder.watchedNamespace" -}}
{{- .Values.discovery.namespace | default .Release.Namespace -}}
{{- end -}}

{{- define "herder.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "herder.labels" -}}
{{ include "herder.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "herder.metadata" -}}
name: {{ include "herder.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "herder.labels" . | nindent 2 }}
{{- end -}}
