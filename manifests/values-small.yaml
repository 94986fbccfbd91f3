# One server and one etcd member, for trying it out. Every restart of either pauses all controllers.
server:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
etcd:
  members: 1
  dataSize: 1Gi
  walSize: 1Gi
  extraArgs: [--quota-backend-bytes=268435456]
  resources:
    requests: {cpu: 50m, memory: 128Mi}
