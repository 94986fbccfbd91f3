# A heartbeat that waits behind other traffic can cost its member the lease. Both kube-apiserver and the
# vnodeslice server follow these objects.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: vnodeslice-heartbeats
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 30
    # Lent seats come back only at the next adjustment, up to 10 s later: a whole lease.
    lendablePercent: 0
    limitResponse:
      type: Queue
      queuing:
        queues: 64
        handSize: 4
        # All replicas of a controller are one user, and so share one hand of queues.
        queueLengthLimit: 250
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: vnodeslice-heartbeats
spec:
  # Beside leader election (100 and 200), whose place heartbeats take.
  matchingPrecedence: 250
  priorityLevelConfiguration:
    name: vnodeslice-heartbeats
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: Group
          group:
            name: system:authenticated
      resourceRules:
        - apiGroups: [loadbalance.k8s.io]
          resources: [heartbeats]
          verbs: [create]
          namespaces: ["*"]
---
# A heartbeat may have to wait for its access review, so reviews must not queue with ordinary workloads. Nor
# may they share the heartbeats' level, whose seats could all be held by heartbeats that wait for them.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: vnodeslice-reviews
spec:
  matchingPrecedence: 250
  priorityLevelConfiguration:
    name: workload-high
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: vnodeslice
            namespace: vnodeslice-system
      resourceRules:
        - apiGroups: [authorization.k8s.io, authentication.k8s.io]
          resources: [subjectaccessreviews, tokenreviews]
          verbs: [create]
          clusterScope: true
