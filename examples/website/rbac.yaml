# The operator runs in the namespace websites, and works in team-a and team-b. It has no cluster-wide right.
apiVersion: v1
kind: Namespace
metadata: {name: websites}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator, namespace: websites}
---
apiVersion: loadbalance.k8s.io/v1
kind: Ring
metadata: {name: websites, namespace: websites}
spec: {slices: 32}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator-member, namespace: websites}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vnodeslice-member}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: websites}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-a}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: website-operator, namespace: team-a}
rules:
  - {apiGroups: [example.com], resources: [websites], verbs: [get, list, watch, patch]}
  - {apiGroups: [example.com], resources: [websites/status], verbs: [patch]}
  # Only a cluster that runs OwnerReferencesPermissionEnforcement asks for this.
  - {apiGroups: [example.com], resources: [websites/finalizers], verbs: [update]}
  - {apiGroups: [example.com], resources: [webservers], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: website-operator, namespace: team-a}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: website-operator}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: websites}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-b}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: website-operator, namespace: team-b}
rules:
  - {apiGroups: [example.com], resources: [websites], verbs: [get, list, watch, patch]}
  - {apiGroups: [example.com], resources: [websites/status], verbs: [patch]}
  # Only a cluster that runs OwnerReferencesPermissionEnforcement asks for this.
  - {apiGroups: [example.com], resources: [websites/finalizers], verbs: [update]}
  - {apiGroups: [example.com], resources: [webservers], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: website-operator, namespace: team-b}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: website-operator}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: websites}
