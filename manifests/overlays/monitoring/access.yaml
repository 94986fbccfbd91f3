# Prometheus scrapes the server as this account, so that Prometheus's own token is never sent to the server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vnodeslice-metrics
  namespace: vnodeslice-system
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: vnodeslice-metrics-token
  namespace: vnodeslice-system
  annotations:
    kubernetes.io/service-account.name: vnodeslice-metrics
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vnodeslice-metrics
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vnodeslice-metrics
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vnodeslice-metrics
subjects:
  - kind: ServiceAccount
    name: vnodeslice-metrics
    namespace: vnodeslice-system
---
# Allows Prometheus to discover the pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vnodeslice-discovery
  namespace: vnodeslice-system
rules:
  - apiGroups: [""]
    resources: [services, endpoints, pods]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vnodeslice-discovery
  namespace: vnodeslice-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vnodeslice-discovery
subjects:
  - kind: ServiceAccount
    name: prometheus-k8s
    namespace: monitoring
---
# etcd's metrics port is plain HTTP and exposes no stored data. The base NetworkPolicy blocks it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vnodeslice-etcd-metrics
  namespace: vnodeslice-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: etcd
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 2381
