{{- $mounted := dict "tls" .Values.tlsSecret "tenant-keys" .Values.tenantKeysSecret "admin-keys" .Values.adminKeysSecret -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "herder.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels: {{- include "herder.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "herder.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (int .Values.ports.metrics | toString) }}
      annotations: {{- merge dict .Values.podAnnotations $scrape | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "herder.serviceAccount" . }}
      automountServiceAccountToken: {{ .Values.discovery.enabled }}
      # A Service named herder would set variables that look like Herder's settings.
      enableServiceLinks: false
      # The last 10 s are for telling the requests that remain, and for closing the stores.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySecs .Values.shutdown.gracePeriodSecs 10 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with pick .Values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: herder
          {{- $repository := required "Set image.repository to where you pushed Herder's image" .Values.image.repository }}
          image: "{{ $repository }}:{{ include "herder.text" (.Values.image.tag | default .Chart.AppVersion) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "herder.args" . | nindent 12 }}
          {{- if or .Values.secrets .Values.extraEnv }}
          env:
            {{- range $variable, $reference := .Values.secrets }}
            {{- if not (kindIs "map" $reference) }}
            {{- fail (printf "secrets.%s takes the name and key of a Secret, not a value" $variable) }}
            {{- end }}
            - name: {{ $variable | quote }}
              valueFrom:
                secretKeyRef: {{- toYaml $reference | nindent 18 }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            {{- range $name, $port := .Values.ports }}
            - name: {{ $name }}
              containerPort: {{ int $port }}
            {{- end }}
          startupProbe:
            httpGet: {path: /liveness, port: health}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /liveness, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: {{ .Values.probes.readinessPath | quote }}, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.shutdown.delaySecs | quote }}]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            # Tokenizers from the hub, and the default SQLite history.
            - {name: home, mountPath: /home/herder}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $mounted }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/herder/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $mounted }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ $secret | quote }}}
        {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
