{{/* Refuses what cannot work in this cluster. `helm template` has no cluster, so there every lookup is empty. */}}
{{ define "vnodeslice.preflight" }}
  {{ with lookup "apps/v1" "Deployment" .namespace "vnodeslice" }}
    {{ $old := include "vnodeslice.etcdServers" . | splitList "," }}
    {{ $new := include "vnodeslice.etcdServers" (get $.objects "Deployment/vnodeslice") | splitList "," }}
    {{ if eq (concat $old $new | uniq | len) (add (uniq $old | len) (uniq $new | len)) }}
      {{ fail (printf "The server runs on another etcd, %s. Keep one of its addresses, or uninstall first." (join "," $old)) }}
    {{ end }}
  {{ end }}

  {{ $set := get .objects "StatefulSet/vnodeslice-etcd" }}
  {{ $live := lookup "apps/v1" "StatefulSet" .namespace "vnodeslice-etcd" }}
  {{ if and $set $live (ne (first $set.spec.volumeClaimTemplates).metadata.name (first $live.spec.volumeClaimTemplates).metadata.name) }}
    {{ fail "etcd.members cannot be changed. Uninstall first, and expect an empty etcd." }}
  {{ end }}
  {{ if and $set (lookup "v1" "Namespace" "" "kube-system") }}
    {{ $class := .Values.etcd.storageClass | default "" }}
    {{ $name := printf "%s-vnodeslice-etcd-0" (first $set.spec.volumeClaimTemplates).metadata.name }}
    {{ $claim := lookup "v1" "PersistentVolumeClaim" .namespace $name }}
    {{ $found := dig "spec" "volumeName" "" $claim }}
    {{ if and $claim $class (ne $class (dig "spec" "storageClassName" "" $claim)) }}
      {{ fail (printf "The PersistentVolumeClaim %s does not have the class %s. To start with new volumes, uninstall and delete etcd's claims." $name $class) }}
    {{ end }}
    {{ range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
      {{ $marks := pick (.metadata.annotations | default dict) "storageclass.kubernetes.io/is-default-class" "storageclass.beta.kubernetes.io/is-default-class" }}
      {{ $isDefault := values $marks | has "true" }}
      {{ if or (eq .metadata.name $class) (and $isDefault (not $class)) }}{{ $found = true }}{{ end }}
    {{ end }}
    {{ if not $found }}
      {{ range (lookup "v1" "PersistentVolume" "" "").items }}
        {{ if and (eq .status.phase "Available") (eq (.spec.storageClassName | default "") $class) }}{{ $found = true }}{{ end }}
      {{ end }}
    {{ end }}
    {{ if not $found }}
      {{ fail (printf "etcd needs volumes, but the cluster has no %s. Set etcd.storageClass to one that it has." (empty $class | ternary "default StorageClass" (print "StorageClass " $class))) }}
    {{ end }}
  {{ end }}
{{ end }}

{{ define "vnodeslice.etcdServers" -}}
  {{ range (first .spec.template.spec.containers).env }}{{ if eq .name "ETCD_SERVERS" }}{{ .value }}{{ end }}{{ end }}
{{- end }}
