# Every object is named after the release.

# `make image` builds it. Push it, and put your registry here.
image: tgi-hpu:gaudi
imagePullSecrets: []

# A Hub id, or a folder on the cache volume.
model: meta-llama/Llama-3.1-8B-Instruct
revision: ""
# These load beside the model, on its card.
embeddingModel: ""
rerankerModel: ""

# Further flags of text-generation-launcher, such as `max-total-tokens: 4096`. A list repeats its flag, and a
# mapping becomes JSON.
flags: {}
# Further variables, each with a `name` and a `value` or `valueFrom`.
env: []
port: 8080
# The seconds that running requests get to finish when a pod stops.
gracefulTerminationTimeout: 90

# The Gaudi cards of each pod. Several cards split the model by tensor parallelism, unless `flags` sets the
# parallelism. 0 is for the `cpu` image.
cards: 1
hugePagesMiPerCard: 12000
resources:
  limits:
    memory: 64Gi

# A Secret that you create, so that no key is stored in the release. The fields below name its entries, and
# "" leaves one out.
secret:
  name: "" # default: the release's name
  hfToken: hf-token
  apiKey: api-key
  # Named keys, for --api-keys-file. The entry is mounted as a file, so a change reaches the running pods.
  apiKeysFile: ""
# Without this, the chart refuses to install a server that has no key.
allowNoKey: false

# The volume at /data, for weights and compiled code. Without it, each new pod downloads and compiles.
cache:
  enabled: true
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 100Gi

service:
  type: ClusterIP
  port: 80

# This applies only without autoscaling.
replicas: 1
# It needs a metrics adapter that exposes `tgi_load` as a pod metric.
autoscaling:
  enabled: true
  minReplicas: 1
  maxReplicas: 8
  targetLoad: 700m

monitoring:
  # The prometheus.io annotations on each pod.
  annotations: true
  # The Prometheus Operator's PodMonitor and PrometheusRule. The rules cover every release, so turn them on in one.
  podMonitor: false
  alerts: false
  # A ConfigMap with the dashboard, for Grafana's sidecar.
  dashboard: false
  # The labels by which the operator selects its objects, such as `release: prometheus`.
  labels: {}

# `type: Recreate` is for a cluster that has no spare card for a rolling update.
strategy: {}
nodeSelector: {}
tolerations: []
affinity: {}
