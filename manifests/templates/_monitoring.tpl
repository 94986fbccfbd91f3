{{/* Edits the monitoring objects in the dict `.objects`, and adds the dashboard. */}}
{{ define "vnodeslice.monitoring" }}
  {{ $values := .Values.monitoring }}
  {{ $subject := first (get .objects "RoleBinding/vnodeslice-discovery").subjects }}
  {{ $_ := set $subject "namespace" $values.prometheus.namespace }}
  {{ $_ = set $subject "name" $values.prometheus.serviceAccount }}
  {{ with get .objects "NetworkPolicy/vnodeslice-etcd-metrics" }}
    {{ $selector := (first (first .spec.ingress).from).namespaceSelector }}
    {{ $_ = set $selector.matchLabels "kubernetes.io/metadata.name" $values.prometheus.namespace }}
  {{ end }}
  {{ range .objects }}
    {{ if and $values.labels (hasPrefix "monitoring.coreos.com/" .apiVersion) }}
      {{ $_ = mergeOverwrite .metadata (dict "labels" $values.labels) }}
    {{ end }}
  {{ end }}
  {{ $metadata := dict "name" "vnodeslice-dashboard" "namespace" .namespace "labels" (dict "grafana_dashboard" "1") }}
  {{ $data := dict "vnodeslice.json" (.Files.Get "overlays/monitoring/dashboard.json") }}
  {{ $dashboard := dict "apiVersion" "v1" "kind" "ConfigMap" "metadata" $metadata "data" $data }}
  {{ $_ = set .objects "ConfigMap/vnodeslice-dashboard" $dashboard }}
{{ end }}
