# 625 members with their watches, through kube-apiserver. Two fast cores carry `--scale 4`.
# settle is 0. Otherwise the planner would delay a stream of joins by up to 5 s, the whole start-up objective.
phases:
  - name: joining
    slices: 1,024
    members: 375
    lease: 20s
    settle: 0
    hold: 5s
  # Joins are rate-limited from here. Unlimited joins use all spare CPU, and the server then tells them to wait.
  - name: growing
    members: 625
    joinRate: 2/s
    hold: 25s
  - name: churn
    churn: 1/s
    crashes: 0.2/s
    lists: 0.2/s
    hold: 15s
