apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  x509: {clientCAFile: /var/lib/node/pki/ca.crt}
clusterDNS: [10.244.0.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/node/volume-plugins
makeIPTablesUtilChains: false
# The node has no cgroups of its own, and shares this machine's disk and memory.
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
# A changed Secret reaches its pods sooner than by default.
syncFrequency: 10s
