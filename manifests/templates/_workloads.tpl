{{/* These helpers edit the dict `.objects` in place. Their output is discarded. */}}

{{/* Applies the values that the server and etcd share to `.pod`. `.own` is either's section of the values. */}}
{{ define "vnodeslice.pod" }}
  {{ $container := first .pod.containers }}
  {{ $_ := set $container "image" .image }}
  {{ $_ = mergeOverwrite $container.resources (.own.resources | default dict) }}
  {{ with .Values.image.pullPolicy }}{{ $_ = set $container "imagePullPolicy" . }}{{ end }}
  {{ with .Values.imagePullSecrets }}{{ $_ = set $.pod "imagePullSecrets" . }}{{ end }}
  {{ range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
    {{ with get $.own $field }}{{ $_ = set $.pod $field . }}{{ end }}
  {{ end }}
  {{ if .Values.openshift }}
    {{ $_ = set .pod "securityContext" (omit .pod.securityContext "runAsUser" "runAsGroup" "fsGroup") }}
  {{ end }}
{{ end }}

{{ define "vnodeslice.server" }}
  {{ $spec := (get .objects "Deployment/vnodeslice").spec }}
  {{ $_ := set $spec "replicas" .Values.server.replicas }}
  {{ include "vnodeslice.pod" (dict "pod" $spec.template.spec "own" .Values.server "image" .image "Values" .Values) }}
  {{ $container := first $spec.template.spec.containers }}
  {{ $port := int .Values.server.port }}
  {{ if ne $port 8443 }}
    {{ $_ = set $container "args" (toJson $container.args | replace "=8443" (print "=" $port) | fromJsonArray) }}
    {{ $_ = set (first $container.ports) "containerPort" $port }}
    {{/* The default port stays open for the old pods of a rollout. */}}
    {{ $rule := first (get .objects "NetworkPolicy/vnodeslice").spec.ingress }}
    {{ $_ = set $rule "ports" (append $rule.ports (dict "port" $port)) }}
  {{ end }}
  {{ $_ = set $container "args" (concat $container.args (.Values.server.extraArgs | default list)) }}
{{ end }}

{{ define "vnodeslice.etcd" }}
  {{ $values := .Values.etcd }}
  {{ $set := get .objects "StatefulSet/vnodeslice-etcd" }}
  {{ $container := first $set.spec.template.spec.containers }}

  {{/* etcd keeps its image until a release ships another etcd. The annotation is explained in base/etcd.yaml. */}}
  {{ $image := .image }}
  {{ $key := "loadbalance.k8s.io/etcd-version" }}
  {{ $live := lookup "apps/v1" "StatefulSet" .namespace "vnodeslice-etcd" }}
  {{ if $values.image }}
    {{ $image = $values.image }}
    {{ $_ := set $set.metadata.annotations $key "custom" }}
  {{ else if ne (toString $values.version) "3.5" }}
    {{ fail "The server's image holds etcd 3.5, so another etcd.version needs etcd.image." }}
  {{ else if eq (dig "metadata" "annotations" $key "" $live) (get $set.metadata.annotations $key) }}
    {{/* An image that has not run yet may be a mistake, which this upgrade corrects. */}}
    {{ if and $live.status.readyReplicas (eq (get $live.status "currentRevision") (get $live.status "updateRevision")) }}
      {{ $image = (first $live.spec.template.spec.containers).image }}
    {{ end }}
  {{ end }}
  {{ include "vnodeslice.pod" (dict "pod" $set.spec.template.spec "own" $values "image" $image "Values" .Values) }}

  {{ if ne (toString $values.version) "3.5" }}
    {{ $patch := .Files.Get "overlays/etcd-3.6/patch.yaml" | fromYaml }}
    {{ $_ := set $container "command" (first $patch.spec.template.spec.containers).command }}
  {{ end }}
  {{ range $set.spec.volumeClaimTemplates }}
    {{ $claim := .spec }}
    {{ with $values.storageClass }}{{ $_ := set $claim "storageClassName" . }}{{ end }}
    {{ with get $values (print .metadata.name "Size") }}{{ $_ := set $claim.resources.requests "storage" . }}{{ end }}
  {{ end }}
  {{ if eq (int $values.members) 1 }}{{ include "vnodeslice.singleMember" . }}{{ end }}
  {{ $_ := set $container "args" (concat $container.args ($values.extraArgs | default list)) }}

  {{ $quota := regexFindAll "--quota-backend-bytes=[0-9]+" (join " " $container.args) -1 | last | trimPrefix "--quota-backend-bytes=" }}
  {{ if and $values.dataSize (lt (include "vnodeslice.bytes" $values.dataSize | int64) (int64 $quota)) }}
    {{ fail (printf "etcd.dataSize, %s, is below etcd's quota of %s bytes, so the disk would fill first. Make it twice the quota, or lower --quota-backend-bytes in etcd.extraArgs." $values.dataSize $quota) }}
  {{ end }}
{{ end }}

{{ define "vnodeslice.singleMember" }}
  {{ $spec := (get .objects "StatefulSet/vnodeslice-etcd").spec }}
  {{ $_ := set $spec "replicas" 1 }}
  {{ $container := first $spec.template.spec.containers }}
  {{ $args := regexReplaceAll "(--initial-cluster=[^,]+)[^\"]+" (toJson $container.args) "${1}" }}
  {{ $_ = set $container "args" (fromJsonArray $args) }}
  {{ $servers := first (first (get .objects "Deployment/vnodeslice").spec.template.spec.containers).env }}
  {{ $_ = set $servers "value" (splitList "," $servers.value | first) }}
  {{/*
  Two new members would form a second etcd beside this one, and a slice could have an owner in each. With other
  names for the volumes, which are immutable, `members` cannot change and a later installation cannot reuse them.
  */}}
  {{ range $spec.volumeClaimTemplates }}
    {{ $name := .metadata.name }}
    {{ $_ = set .metadata "name" (print "single-" $name) }}
    {{ range $container.volumeMounts }}
      {{ if eq .name $name }}{{ $_ = set . "name" (print "single-" $name) }}{{ end }}
    {{ end }}
  {{ end }}
{{ end }}

{{ define "vnodeslice.externalEtcd" }}
  {{ range $key, $object := .objects }}
    {{ if hasPrefix "vnodeslice-etcd" $object.metadata.name }}{{ $_ := unset $.objects $key }}{{ end }}
  {{ end }}
  {{ $pod := (get .objects "Deployment/vnodeslice").spec.template.spec }}
  {{ $_ := set (first (first $pod.containers).env) "value" (join "," .Values.externalEtcd.servers) }}
  {{ range $pod.volumes }}
    {{ if eq .name "etcd-client" }}{{ $_ = set .secret "secretName" $.Values.externalEtcd.secretName }}{{ end }}
  {{ end }}
{{ end }}
