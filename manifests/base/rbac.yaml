# These are all of the server's permissions. It never reads Secrets, or the objects that controllers reconcile.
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
  # The server rejects new objects in a namespace that is missing or terminating.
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
# Allows the server to create TokenReviews and SubjectAccessReviews.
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
# Allows the server to read the ConfigMap with the front proxy's CA. This binding must stay in kube-system.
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
