# 10,000 members of the largest ring, straight to two replicas over mTLS. Then the planner's replica is restarted.
route: direct
replicas: 2
phases:
  - name: joining
    slices: 65,536
    members: 10,000
    lease: 60s
    settle: 0
    hold: 20s
  - name: churn
    churn: 1/s
    hold: 15s
  - name: restart
    churn: 0
    restart: graceful
    # Longer than the lease, so that one that was not renewed has run out.
    hold: 65s
    # Half of all connections are made anew at once. That may be slow, but must cost no lease.
    objectives: {call: any, list: any, watch: any}
