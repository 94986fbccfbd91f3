# Three outages that each cost every lease, at about 0.8 of what two cores carry with 4 s leases.
objectives: {call: any, list: any, watch: any, startup: any, handoff: any, leasesLost: any}
phases:
  - {name: joining, slices: 1536, members: 360, lease: 4s, joinRate: 15/s, hold: 5s, objectives: {leasesLost: 0}}
  - {name: replicas, freeze: replicas, hold: 15s}
  - {name: etcd, freeze: etcd, hold: 15s}
  - {name: kube-apiserver, freeze: kube-apiserver, hold: 15s}
