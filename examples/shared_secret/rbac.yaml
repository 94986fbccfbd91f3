apiVersion: v1
kind: Namespace
metadata: {name: shared-secrets}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator, namespace: shared-secrets}
---
apiVersion: loadbalance.k8s.io/v1
kind: Ring
metadata: {name: shared-secrets, namespace: shared-secrets}
spec: {slices: 32}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator-member, namespace: shared-secrets}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vnodeslice-member}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: shared-secrets}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: shared-secret-operator}
rules:
  - {apiGroups: [example.com], resources: [sharedsecrets], verbs: [get, list, watch]}
  - {apiGroups: [example.com], resources: [sharedsecrets/status], verbs: [patch]}
  # Only a cluster that runs OwnerReferencesPermissionEnforcement asks for this.
  - {apiGroups: [example.com], resources: [sharedsecrets/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: shared-secret-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shared-secret-operator}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: shared-secrets}
