# A run of half a minute that measures every indicator. It is small enough for an existing cluster.
phases:
  - name: joining
    slices: 256
    members: 20
    lease: 4s
    watchers: 10
    lists: 1/s
    hold: 5s
  - name: churn
    churn: 0.5/s
    crashes: 0.2/s
    hold: 10s
