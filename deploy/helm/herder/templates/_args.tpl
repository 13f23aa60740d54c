{{- define "herder.args" -}}
- launch
- {{ printf "--host=%s" .Values.host | quote }}
- --port={{ int .Values.ports.http }}
- --health-check-port={{ int .Values.ports.health }}
- {{ printf "--prometheus-host=%s" .Values.host | quote }}
- --prometheus-port={{ int .Values.ports.metrics }}
- --shutdown-grace-period-secs={{ int .Values.shutdown.gracePeriodSecs }}
- --processes={{ .Values.processes }}
{{- if .Values.tlsSecret }}
- --tls-cert-path=/etc/herder/tls/tls.crt
- --tls-key-path=/etc/herder/tls/tls.key
{{- end }}
{{- if .Values.tenantKeysSecret }}
- --tenant-api-key-file=/etc/herder/tenant-keys/keys
{{- end }}
{{- if .Values.adminKeysSecret }}
- --control-plane-api-keys-file=/etc/herder/admin-keys/keys
{{- end }}
{{- if .Values.discovery.enabled }}
{{- include "herder.discoveryArgs" . }}
{{- end }}
{{- $owned := dict "--shutdown-grace-period-secs" "shutdown.gracePeriodSecs" "--port" "ports.http"
  "--health-check-port" "ports.health" "--prometheus-port" "ports.metrics"
  "--service-discovery-namespace" "discovery.namespace" }}
{{- range .Values.extraArgs }}
{{- $flag := toString . | splitList "=" | first }}
{{- with get $owned $flag }}
{{- fail (printf "Set %s in place of %s, so that the manifests follow" . $flag) }}
{{- end }}
- {{ include "herder.text" . | quote }}
{{- end }}
{{- end -}}

{{- define "herder.discoveryArgs" }}
{{- $discovery := .Values.discovery }}
{{- if not (or $discovery.selector $discovery.prefillSelector $discovery.decodeSelector $discovery.encodeSelector) }}
{{- fail "Set discovery.selector to the labels of the workers' pods, or discovery.enabled to false" }}
{{- end }}
{{- if and $discovery.allNamespaces $discovery.namespace }}
{{- fail "Set discovery.namespace or discovery.allNamespaces, not both" }}
{{- end }}
- --discovery-provider=kubernetes
- --service-discovery-port={{ int $discovery.port }}
{{- if not $discovery.allNamespaces }}
- --service-discovery-namespace={{ include "herder.watchedNamespace" . }}
{{- end }}
{{- range $name := list "selector" "prefillSelector" "decodeSelector" "encodeSelector" }}
{{- range $key, $value := get $discovery $name | default dict }}
- {{ printf "--%s=%s=%s" (kebabcase $name) $key (include "herder.text" $value) | quote }}
{{- end }}
{{- end }}
{{- with $discovery.modelIdFrom }}
- {{ printf "--model-id-from=%s" . | quote }}
{{- end }}
{{- end -}}

{{/* Helm reads every number as a float, and would write 20260101 as 2.0260101e+07. */}}
{{- define "herder.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end -}}
