image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one need secrets.HERDER_STATE_URL and a shared history to act as one gateway.
replicas: 1
# In each pod: a number, or auto. Request a CPU for each.
processes: 1

# "::" in an IPv6 or dual-stack cluster.
host: 0.0.0.0
ports:
  http: 30000
  metrics: 29000
  health: 30001

service:
  type: ClusterIP
  port: 80
  annotations: {}

discovery:
  # Without it the chart grants no access to the API, and mounts no token.
  enabled: true
  # The labels of the workers' pods, such as {app: vllm}. Give at least one selector.
  selector: {}
  prefillSelector: {}
  decodeSelector: {}
  encodeSelector: {}
  # The workers' port, in pods with no smg.ai/worker-ports annotation.
  port: 8000
  # The release's by default. The Role is made there.
  namespace: ""
  # Watches every namespace, under a ClusterRole.
  allNamespaces: false
  # namespace, label:KEY or annotation:KEY
  modelIdFrom: ""

# Names of Secrets that exist already. They are mounted as files, so a change needs no restart.
tlsSecret: ""         # With tls.crt and tls.key. The gateway then serves HTTPS.
tenantKeysSecret: ""  # With `keys`, as for --tenant-api-key-file.
adminKeysSecret: ""   # With `keys`, as for --control-plane-api-keys-file.

# Any further flags of `herder launch`, such as [--policy, round_robin].
extraArgs: []
# Variables from Secrets that exist already, such as {HERDER_STATE_URL: {name: redis, key: url}}.
secrets: {}
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []

shutdown:
  # A stopping pod serves on for this long, while the cluster's proxies stop sending to it.
  delaySecs: 5
  # Then open requests have this long. The pod's own grace period follows from the two.
  gracePeriodSecs: 180

probes:
  # It fails while no model can be served. /liveness keeps a gateway with no workers in its Service.
  readinessPath: /readiness

serviceAccount:
  create: true
  # The release's full name by default.
  name: ""
  annotations: {}
rbac:
  create: true

resources:
  requests:
    cpu: "1"
    memory: 512Mi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
