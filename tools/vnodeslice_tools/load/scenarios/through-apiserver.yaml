# 2,000 members with their watches, through kube-apiserver.
# settle is 0, since a stream of joins would otherwise be held for up to 5 s, which is all that a start-up may take.
phases:
  - name: joining
    slices: 4,096
    members: 1,500
    lease: 20s
    settle: 0
    hold: 5s
  # Unscheduled joins take all the CPU that there is, and from here on the members need most of two cores.
  - name: growing
    members: 2,000
    joinRate: 2/s
    hold: 25s
  - name: churn
    churn: 1/s
    crashes: 0.2/s
    lists: 0.2/s
    hold: 15s
