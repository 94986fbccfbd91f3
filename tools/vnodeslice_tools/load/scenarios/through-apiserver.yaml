# 2,000 members with their watches, through kube-apiserver.
# settle is 0, since a stream of joins would otherwise be held for up to 5 s, which is all that a start-up may take.
phases:
  - name: joining
    slices: 4,096
    members: 2,000
    lease: 20s
    settle: 0
    hold: 20s
  - name: churn
    churn: 1/s
    crashes: 0.2/s
    lists: 0.2/s
    hold: 15s
