# Offers far more members than two cores can carry. Those already in keep their leases, and the others wait.
phases:
  - {name: joining, slices: 4096, members: 900, lease: 10s, settle: 0, hold: 10s}
  - name: offered
    newcomers: 1,500
    joinRate: 20/s
    hold: 150s
    objectives: {call: any, watch: any, handoff: any}
