# The StatefulSet controller starts a rollout by deleting the last pod, even while another pod is down, and etcd
# then loses its quorum. This policy refuses such a rollout, whichever tool asks for it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vnodeslice-etcd
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: vnodeslice-system
    resourceRules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [statefulsets]
        resourceNames: [vnodeslice-etcd]
        operations: [UPDATE]
  variables:
    - name: startsRollout
      expression: >-
        object.spec.updateStrategy.type != 'OnDelete' &&
        (object.spec.template != oldObject.spec.template || oldObject.spec.updateStrategy.type == 'OnDelete')
    - name: ready
      expression: oldObject.status.?readyReplicas.orValue(0)
    - name: quorumIsAtRisk
      expression: variables.ready < oldObject.spec.replicas && variables.ready * 2 > oldObject.spec.replicas
    # A rollout that is stuck at its first pod may be corrected, because that pod is replaced first again.
    - name: stuckAtFirstPod
      expression: >-
        oldObject.spec.updateStrategy.type != 'OnDelete' && oldObject.status.?updatedReplicas.orValue(0) == 1
  validations:
    - expression: "!variables.startsRollout || !variables.quorumIsAtRisk || variables.stuckAtFirstPod"
      message: >-
        an etcd member is not ready, so restarting another would cost etcd its quorum. Repair that member first:
        see "Change etcd while a member is down" in docs/operations/runbooks.md
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vnodeslice-etcd
spec:
  policyName: vnodeslice-etcd
  validationActions: [Deny]
