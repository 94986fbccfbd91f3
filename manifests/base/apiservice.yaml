# Apply this last and delete it first: while it is registered but unavailable, no namespace in the cluster can
# finish deleting. `vnodeslice install` or cert-manager fills in spec.caBundle.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.loadbalance.k8s.io
spec:
  group: loadbalance.k8s.io
  version: v1
  groupPriorityMinimum: 1000
  versionPriority: 15
  service:
    namespace: vnodeslice-system
    name: vnodeslice
    port: 443
