# A heartbeat that is queued behind other traffic can make its member lose the lease. Both kube-apiserver and
# the vnodeslice server enforce these objects.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: vnodeslice-heartbeats
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 30
    # Lent seats are returned only at the next adjustment, up to 10 s later, which is a whole default lease.
    lendablePercent: 0
    limitResponse:
      type: Queue
      queuing:
        queues: 64
        handSize: 4
        # All replicas of a controller are one user, so shuffle sharding gives them the same few queues.
        queueLengthLimit: 250
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: vnodeslice-heartbeats
spec:
  # This is next to the built-in leader election schemas (100 and 200), since heartbeats do the same job.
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
# A heartbeat may wait for its access review, so reviews must not queue behind ordinary workloads. They must
# not share the heartbeats' level either: heartbeats that are waiting for reviews could hold all of its seats.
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
