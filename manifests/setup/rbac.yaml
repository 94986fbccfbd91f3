# The permissions of the Jobs that issue and renew the certificates and that register the APIService.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vnodeslice-setup
  namespace: vnodeslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vnodeslice-setup
  namespace: vnodeslice-system
rules:
  # RBAC cannot limit a POST to certain names.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames:
      - vnodeslice-serving-ca
      - vnodeslice-serving
      - vnodeslice-etcd-ca
      - vnodeslice-etcd
      - vnodeslice-etcd-client
    verbs: [get, patch]
  # With these, a Job waits for the pods and says why they are not ready.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    resourceNames: [vnodeslice, vnodeslice-etcd]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [vnodeslice]
    verbs: [get]
  # After a failed first installation, a Job replaces the outdated etcd pods that do not run.
  - apiGroups: [""]
    resources: [pods]
    resourceNames: [vnodeslice-etcd-0, vnodeslice-etcd-1, vnodeslice-etcd-2]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vnodeslice-setup
  namespace: vnodeslice-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vnodeslice-setup
subjects:
  - kind: ServiceAccount
    name: vnodeslice-setup
    namespace: vnodeslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vnodeslice-setup
rules:
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.loadbalance.k8s.io]
    verbs: [get, create, patch, delete]
  # This binding tells where the server is installed, and owns the APIService.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [vnodeslice-server]
    verbs: [get]
  # Listing Rings proves that the API answers.
  - apiGroups: [loadbalance.k8s.io]
    resources: [rings]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vnodeslice-setup
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vnodeslice-setup
subjects:
  - kind: ServiceAccount
    name: vnodeslice-setup
    namespace: vnodeslice-system
