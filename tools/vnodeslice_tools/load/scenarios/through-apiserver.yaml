# 2,500 members with their watches, through kube-apiserver.
# settle is 0. Otherwise the planner would delay a stream of joins by up to 5 s, the whole start-up objective.
phases:
  - name: joining
    slices: 4,096
    members: 1,500
    lease: 20s
    settle: 0
    hold: 5s
  # Joins are rate-limited from here. Unlimited joins use all spare CPU, and the server then tells them to wait.
  - name: growing
    members: 2,500
    joinRate: 8/s
    hold: 25s
  - name: churn
    churn: 1/s
    crashes: 0.2/s
    lists: 0.2/s
    hold: 15s
