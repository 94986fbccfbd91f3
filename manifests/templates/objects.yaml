{{- /*
Loads the shipped manifests into a dict by "Kind/name", lets each helper edit them, and prints them.
The Namespace is left to Helm, and the APIService to a hook.
*/ -}}
{{- $files := list "setup/rbac.yaml" "setup/renewal.yaml" }}
{{- range (.Files.Get "base/kustomization.yaml" | fromYaml).resources }}
  {{- $files = append $files (print "base/" .) }}
{{- end }}
{{- $files = without $files "base/namespace.yaml" "base/apiservice.yaml" }}
{{- if .Values.certManager.enabled }}
  {{- $files = append $files "overlays/cert-manager/certificates.yaml" }}
{{- end }}
{{- if .Values.monitoring.enabled }}
  {{- range (.Files.Get "overlays/monitoring/kustomization.yaml" | fromYaml).resources }}
    {{- $files = append $files (print "overlays/monitoring/" .) }}
  {{- end }}
{{- end }}

{{- $objects := dict }}
{{- range $files }}
  {{- range regexSplit "(?m)^---\\s*$" ($.Files.Get .) -1 }}
    {{- $object := fromYaml . | toJson | replace "vnodeslice-system" $.Release.Namespace | fromJson }}
    {{- $_ := set $objects (print $object.kind "/" $object.metadata.name) $object }}
  {{- end }}
{{- end }}

{{- $repository := required "Set image.repository to the image that you built from the Dockerfile." .Values.image.repository }}
{{- if not (regexMatch "^([\\w.-]+:[0-9]+/)?\\w[\\w./-]*$" $repository) }}
  {{- fail (printf "image.repository must be a name without a tag or digest, not %s. Put those in image.tag." $repository) }}
{{- end }}
{{- $image := printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"") }}
{{- $context := dict "objects" $objects "image" $image "Values" .Values "Files" .Files "namespace" .Release.Namespace }}
{{- $_ := include "vnodeslice.server" $context }}
{{- $_ = include (empty .Values.externalEtcd.servers | ternary "vnodeslice.etcd" "vnodeslice.externalEtcd") $context }}
{{- if .Values.monitoring.enabled }}
  {{- $_ = include "vnodeslice.monitoring" $context }}
{{- end }}
{{- $_ = include "vnodeslice.jobs" $context }}
{{- $_ = include "vnodeslice.preflight" $context }}

{{- range $objects }}
---
{{ toYaml . }}
{{- end }}
