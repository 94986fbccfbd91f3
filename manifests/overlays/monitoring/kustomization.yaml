# Scraping, alerts and a dashboard, for the Prometheus Operator and Grafana's sidecar. This omits the base, so
# that it works with any installation method: `kubectl apply -k` it, or list it beside another overlay.
#
# It expects Prometheus to run as the ServiceAccount monitoring/prometheus-k8s. Change that in access.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - access.yaml
  - monitors.yaml
  - alerts.yaml
configMapGenerator:
  - name: vnodeslice-dashboard
    namespace: vnodeslice-system
    files: [vnodeslice.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
