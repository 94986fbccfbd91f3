image:
  # The image that you built from the Dockerfile. This is the only required value.
  repository: ""
  # The default is the chart's appVersion. A digest may follow the tag, as in 0.2.0@sha256:...
  tag: ""
  pullPolicy: ""
# A list such as [{name: my-registry}].
imagePullSecrets: []

server:
  # With fewer than two, a restart pauses every controller.
  replicas: 2
  # The pods' port. The control plane of a private GKE cluster reaches only 443 and 10250, so use 10250 there.
  port: 8443
  # Flags for `vnodeslice serve`, such as [--max-members=8000]. They come after the shipped ones.
  extraArgs: []
  # These are merged into the resources in base/server.yaml.
  resources: {}
  # These replace the pod's fields when they are set. The Jobs follow nodeSelector and tolerations too.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

etcd:
  # A whole image name, such as the Dockerfile's `etcd` target or etcd's own image. By default, etcd starts from the
  # server's image and stays on it when that is upgraded. Set this for Argo CD, which cannot see the running image.
  image: ""
  # The minor version in `image`, which decides the names of some flags.
  version: "3.5"
  # 3, or 1 for trying it out. Neither this nor the volumes' class and sizes can be changed later.
  members: 3
  # The default is the cluster's default StorageClass.
  storageClass: ""
  # The defaults are in base/etcd.yaml. Give the data twice etcd's quota, which is 8Gi. Less than the quota is refused.
  dataSize: ""
  walSize: ""
  # These come after the shipped flags, and so override them.
  extraArgs: []
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""

externalEtcd:
  # A list of https://HOST:PORT. If it is not empty, no etcd is installed.
  servers: []
  # Your Secret with etcd's ca.crt, and a client's tls.crt and tls.key.
  secretName: vnodeslice-etcd-client

certManager:
  # Let cert-manager issue and renew the certificates, in place of the Job and the CronJob.
  enabled: false

monitoring:
  # ServiceMonitors and alerts for the Prometheus Operator, and a dashboard for Grafana's sidecar.
  enabled: false
  # The labels by which your Prometheus selects ServiceMonitors and rules.
  labels: {}
  prometheus:
    namespace: monitoring
    serviceAccount: prometheus-k8s

# Leave user and group ids to OpenShift.
openshift: false
