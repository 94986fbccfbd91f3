# Three outages that each cost every lease.
objectives: {call: any, list: any, watch: any, startup: any, handoff: any, leasesLost: any}
phases:
  - {name: joining, slices: 256, members: 60, lease: 4s, joinRate: 2.5/s, hold: 5s, objectives: {leasesLost: 0}}
  - {name: replicas, freeze: replicas, hold: 15s}
  - {name: etcd, freeze: etcd, hold: 15s}
  - {name: kube-apiserver, freeze: kube-apiserver, hold: 15s}
