# Offers more members than two slow cores can carry. Those already in keep their leases, and the others wait.
# Two fast cores are overloaded by `--scale 3`.
phases:
  - {name: joining, slices: 1365, members: 300, lease: 10s, joinRate: 5/s, settle: 0, hold: 10s}
  - name: offered
    newcomers: 500
    joinRate: 400/min
    hold: 150s
    objectives: {call: any, watch: any, handoff: any}
