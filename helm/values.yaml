# With these values the chart serves a small model on a CPU, behind keys that it generates. See examples/ for more.

image:
  # No image is published: build and push your own (docs/deploy.md).
  repository: verbatim-gateway
  # Empty: VERSION-slim, VERSION-cpu or VERSION-gpu, whichever the backends need.
  tag: ""
  # Such as sha256:..., which then decides in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# `models`, `aliases` and `server` are those sections of the gateway's configuration file. An `api_key`
# must be a ${VARIABLE} from `extraEnv`, because the file is a ConfigMap.
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    backends:
      - type: transformers
aliases: []
server:
  drain_seconds: 120
  # With `queue_timeout_seconds`, this must stay below the idle timeout of the ingress.
  keepalive_seconds: 15
  cors_origins: []
  unknown_parameters: refuse
# Those sections of the configuration file.
responses:
  store: true
  ttl_seconds: 3600
turns: {}
# Its `path` is /tmp/captures, which goes with the pod. To keep captures, name a folder of `extraVolumeMounts`.
capture: {}
# Several pods need it, to share stored responses, kept turns, rate limits and quotas.
# With a password in it, it must be a ${VARIABLE} from `extraEnv`.
redisUrl: ""
# Files to put beside the configuration, such as pins, chat templates and a backend's `ca_file`, by name.
files: {}

tls:
  # Makes the pods serve HTTPS. A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it, whose
  # certificate has the name SERVICE.NAMESPACE.svc. Pods take a renewed one without a restart.
  existingSecret: ""

auth:
  # A Secret with one entry for each key, under the key's name, and `tgi_api_key` if `tgi` is enabled.
  # Empty: the chart generates one, which outlives upgrades, rollbacks and `helm uninstall`.
  existingSecret: ""
  # Gives the pods these keys as files and not as variables, so that they follow the Secret without a restart.
  # An entry may then hold several keys, one on each line.
  reloadKeys: false
  # As `keys` in the configuration file, without `key`. One with `key_sha256` or `key_file` needs no entry in the Secret.
  keys:
    - name: default
    - name: admin
      admin: true
  # To serve without keys, set this and `keys: []`.
  allowAnonymous: false

# For gated and private models. The gateway and TGI both get it.
hubToken:
  existingSecret: ""
  key: token

replicas: 1
# For each pod.
gpus: 0
gpuResource: nvidia.com/gpu
resources:
  requests: {cpu: "1", memory: 2Gi}
# Tensor parallelism passes data through /dev/shm. It counts against the pod's memory.
shmSize: 1Gi
# Holds downloaded models and compiled kernels. With neither claim nor size it lasts as long as the pod.
cache:
  existingClaim: ""
  # Creates a claim.
  size: ""
  storageClass: ""
  accessMode: ReadWriteOnce
# How long a pod may take to download and load its model.
startupSeconds: 3600
# How long a pod goes on serving after its deletion, while the proxies learn of it and its clients move.
preStopSeconds: 10
disruptionBudget:
  enabled: true
  maxUnavailable: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # As in a HorizontalPodAutoscaler. Empty: 70% of the CPU request, which is refused for pods with GPUs.
  metrics: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
podAnnotations: {}
podLabels: {}
# Containers beside the gateway's, as in a pod's spec.
extraContainers: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
serviceAccount:
  # false: all pods use the existing account `name`.
  create: true
  # Empty: the release's name, or with `create: false` the namespace's default.
  name: ""
  annotations: {}

# A pool of Text Generation Inference pods, which the gateway finds through DNS.
tgi:
  enabled: false
  # The entry of `models` whose weights, revision and adapters the pool loads, and whose backends it joins.
  model: chat
  # Lower tiers fill first.
  tier: 0
  image:
    repository: ghcr.io/huggingface/text-generation-inference
    tag: 3.3.7
    digest: ""
    pullPolicy: IfNotPresent
  # Empty: the weights as they are.
  quantize: bitsandbytes-nf4
  maxInputTokens: 8191
  maxTotalTokens: 8192
  maxConcurrentRequests: 64
  # Lets the gateway check the ids that the model gets, and that the pods agree. It takes some GPU memory.
  prefillLogprobs: true
  extraArgs: []
  # Lets only the gateway's pods reach the pool, and the peers in `networkPolicyFrom`.
  networkPolicy: true
  networkPolicyFrom: []
  # Scrapes TGI's own metrics, with the labels and interval of `serviceMonitor` below.
  # They are on its serving port, so name Prometheus in `networkPolicyFrom`.
  serviceMonitor: false
  drainSeconds: 120
  # Long enough for cached DNS answers to expire.
  preStopSeconds: 40
  # The rest is as for the gateway's pods.
  replicas: 1
  gpus: 1
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: "4", memory: 24Gi}
  shmSize: 1Gi
  cache:
    existingClaim: ""
    size: ""
    storageClass: ""
    accessMode: ReadWriteOnce
  startupSeconds: 3600
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metrics: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraContainers: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  # TGI's image starts only as root: its Python is under /root.
  podSecurityContext:
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}

service:
  # Another type also exposes /metrics and /ui, which need no key.
  type: ClusterIP
  port: 8000
  annotations: {}

# Both of these expose /v1, /tokenize and /detokenize, and `extraPaths`.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  # 0s is no limit. A proxy's default would cut long replies.
  timeout: 0s
# Exact paths that both expose too. TGI's clients need [/, /generate, /generate_stream, /info, /health].
extraPaths: []

networkPolicy:
  enabled: false
  # Who may reach the gateway. Name the ingress controller and Prometheus too.
  from:
    - podSelector: {}

# The first two need the Prometheus Operator, and the third Grafana's sidecar.
# The alerts and dashboards cover every release, so enable them in one.
serviceMonitor:
  # It sends a key that the chart generates, and that may only read /metrics.
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # Names of alerts to leave out.
  skip: []
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
