apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: server
  endpoints:
    - port: https
      scheme: https
      interval: 15s
      authorization:
        credentials: {name: vnodeslice-metrics-token, key: token}
      tlsConfig:
        serverName: vnodeslice.vnodeslice-system.svc
        ca:
          secret: {name: vnodeslice-serving, key: ca.crt}
---
# This is for etcd's own dashboards. Our alerts use the server's etcd metrics, so they cover an external etcd too.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: vnodeslice-etcd
  namespace: vnodeslice-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: etcd
  endpoints:
    - port: metrics
      interval: 30s
