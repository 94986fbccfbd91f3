# 1,250 members call two replicas directly over mTLS. Then the planner's replica restarts.
# With OpenSSL 3.5 or later, whose handshakes cost less, two fast cores carry `--scale 8`, the largest ring.
route: direct
replicas: 2
phases:
  - name: joining
    slices: 8,192
    members: 1,250
    lease: 60s
    settle: 0
    hold: 20s
  - name: churn
    churn: 1/s
    hold: 15s
  - name: restart
    churn: 0
    restart: graceful
    # The hold is longer than the lease, so that any lease that was not renewed expires.
    hold: 65s
    # Half of all connections reconnect at once. Requests may be slow, but no lease may be lost.
    objectives: {call: any, list: any, watch: any}
