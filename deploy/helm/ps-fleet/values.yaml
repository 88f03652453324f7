image:
  repository: raw-embedding-streaming
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

# A secret with the files of `ps-inspect secrets create`. Each pod mounts only those that it needs.
# The certificate must name *.RELEASE-shards.NAMESPACE.svc.
secret: ps-credentials
# Demand client certificates as well as tokens.
mutualTls: false

shards:
  # These two are fixed at the first install. To resize, install another release and move there.
  count: 3
  # One number for each shard, if they are of unequal size.
  capacities: []
  cacheSize: 2GiB
  logSize: 4GiB
  storage: 200Gi
  # Choose a class of SSDs. By default, the cluster's default class.
  storageClass: ""
  extraArgs: []
  resources:
    requests: { cpu: "2", memory: 4Gi }
    limits: { memory: 4Gi }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# `ps-inspect backup --watch`, for all models. It runs if `url` is set.
backup:
  # As in s3://BUCKET/FOLDER.
  url: ""
  # Refill shards that have lost their data. For that the watcher holds the admin token.
  recover: true
  # A secret with AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or their like.
  envSecret: ""
  # Or a service account that the cloud gives access to the bucket.
  serviceAccountName: ""
  extraArgs: []
  resources:
    requests: { cpu: "1", memory: 1Gi }
    limits: { memory: 1Gi }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# `ps-inspect mirror --watch`, for all models. It runs if `to` is set.
mirror:
  # HOST:PORT of any shard of the other fleet.
  to: ""
  # A secret with that fleet's ca.crt and admin.token. By default, this fleet's.
  secret: ""
  # Whether that fleet demands client certificates. Its secret then needs client.crt and client.key.
  mutualTls: false
  extraArgs: []
  resources:
    requests: { cpu: "1", memory: 1Gi }
    limits: { memory: 1Gi }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# These need the Prometheus Operator. Without it, pods carry the prometheus.io/ annotations.
monitoring:
  # A PodMonitor for this release.
  podMonitor: false
  # A PrometheusRule with the alerts. They cover all fleets, so turn it on in one release only.
  alerts: false
  # The labels by which your Prometheus selects those two.
  labels: {}
