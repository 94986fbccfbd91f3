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
  {{ if and $set $live }}
    {{/* Scaling does not change etcd's membership, so it can cost the quorum. A stopped etcd may be started. */}}
    {{ if not (has (int $live.spec.replicas) (list 0 (int $set.spec.replicas))) }}
      {{ fail (printf "etcd has %v replicas, but etcd.members is %v. See \"etcd has the wrong number of pods\" in docs/operations/runbooks.md." $live.spec.replicas $set.spec.replicas) }}
    {{ end }}
    {{ range $index, $claim := $set.spec.volumeClaimTemplates }}
      {{ $old := (index $live.spec.volumeClaimTemplates $index).spec }}
      {{ $size := $old.resources.requests.storage }}
      {{ if ne (include "vnodeslice.bytes" $size) (include "vnodeslice.bytes" $claim.spec.resources.requests.storage) }}
        {{ fail (printf "etcd.%sSize cannot be changed from %s. Keep it, and expand the PersistentVolumeClaims themselves." (trimPrefix "single-" $claim.metadata.name) $size) }}
      {{ end }}
      {{ if ne (get $old "storageClassName") (get $claim.spec "storageClassName") }}
        {{ fail (printf "etcd.storageClass cannot be changed from %q. To start with new volumes, uninstall and delete etcd's claims." (get $old "storageClassName")) }}
      {{ end }}
    {{ end }}
  {{ end }}
  {{ if and $set (lookup "v1" "Namespace" "" "kube-system") }}
    {{ $class := .Values.etcd.storageClass | default "" }}
    {{ $name := printf "%s-vnodeslice-etcd-0" (first $set.spec.volumeClaimTemplates).metadata.name }}
    {{ $claim := lookup "v1" "PersistentVolumeClaim" .namespace $name }}
    {{ $found := dig "spec" "volumeName" "" $claim }}
    {{ if and $claim $class (ne $class (dig "spec" "storageClassName" "" $claim)) }}
      {{ fail (printf "The PersistentVolumeClaim %s does not have the class %s. To start with new volumes, uninstall and delete etcd's claims." $name $class) }}
    {{ end }}
    {{ $classes := list }}
    {{ range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
      {{ $classes = append $classes .metadata.name }}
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
      {{ $remedy := empty $classes | ternary "Create one" (print "Set etcd.storageClass to one of: " (join ", " $classes)) }}
      {{ fail (printf "etcd needs volumes, but the cluster has no %s. %s." (empty $class | ternary "default StorageClass" (print "StorageClass " $class)) $remedy) }}
    {{ end }}
  {{ end }}
{{ end }}

{{ define "vnodeslice.etcdServers" -}}
  {{ range (first .spec.template.spec.containers).env }}{{ if eq .name "ETCD_SERVERS" }}{{ .value }}{{ end }}{{ end }}
{{- end }}

{{/* Prints a quantity in bytes. kube-apiserver rewrites quantities, such as 1024Mi to 1Gi. */}}
{{ define "vnodeslice.bytes" -}}
  {{ $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 -}}
  {{ $number := regexFind "^[0-9.]+" . -}}
  {{ mulf $number (get $units (trimPrefix $number .)) | int64 -}}
{{ end }}
