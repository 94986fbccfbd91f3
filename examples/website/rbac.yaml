# Apply it in the operator's namespace. To watch all namespaces, make the Role a ClusterRole.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: website-operator
---
apiVersion: loadbalance.k8s.io/v1
kind: Ring
metadata:
  name: websites
spec:
  slices: 64
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: website-operator-member
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vnodeslice-member}
subjects:
  - {kind: ServiceAccount, name: website-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: website-operator
rules:
  - apiGroups: [example.com]
    resources: [websites, websites/status, websites/finalizers]
    verbs: [list, watch, patch, update]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch, create, patch]
  - apiGroups: [""]
    resources: [services, configmaps]
    verbs: [list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: website-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: website-operator}
subjects:
  - {kind: ServiceAccount, name: website-operator}
