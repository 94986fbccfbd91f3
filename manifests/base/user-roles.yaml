# The permissions that a sharded controller needs. Grant them with a RoleBinding in the namespace of its Ring.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vnodeslice-member
rules:
  - apiGroups: [loadbalance.k8s.io]
    resources: [rings, members, virtualnodeslices]
    verbs: [get, list, watch]
  - apiGroups: [loadbalance.k8s.io]
    resources: [members]
    verbs: [create, delete]
  - apiGroups: [loadbalance.k8s.io]
    resources: [heartbeats]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vnodeslice-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [loadbalance.k8s.io]
    resources: [rings, members, virtualnodeslices]
    verbs: [get, list, watch]
---
# This includes the whole member role, because RBAC lets users bind only roles whose permissions they have.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vnodeslice-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [loadbalance.k8s.io]
    resources: [rings, members]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [loadbalance.k8s.io]
    resources: [virtualnodeslices]
    verbs: [get, list, watch, update, patch]
  - apiGroups: [loadbalance.k8s.io]
    resources: [heartbeats]
    verbs: [create]
