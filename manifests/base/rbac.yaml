# All that the server itself may do. It never reads a Secret, nor any object that a controller reconciles.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vnodeslice-server
rules:
  # To refuse new objects in a namespace that is missing or terminating.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [flowcontrol.apiserver.k8s.io]
    resources: [flowschemas, prioritylevelconfigurations]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vnodeslice-server
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vnodeslice-server
subjects:
  - kind: ServiceAccount
    name: vnodeslice
    namespace: vnodeslice-system
---
# TokenReviews and SubjectAccessReviews.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vnodeslice-auth-delegator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:auth-delegator
subjects:
  - kind: ServiceAccount
    name: vnodeslice
    namespace: vnodeslice-system
---
# The ConfigMap that names the front proxy's CA. This must stay in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vnodeslice-authentication-reader
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
  - kind: ServiceAccount
    name: vnodeslice
    namespace: vnodeslice-system
