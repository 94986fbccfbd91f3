{{/* Completes the CronJob in the dict `.objects`, and adds the Jobs that are made from its template. */}}
{{ define "vnodeslice.jobs" }}
  {{ $spec := (get .objects "CronJob/vnodeslice-renewal").spec.jobTemplate.spec }}
  {{ $container := first $spec.template.spec.containers }}
  {{ $server := (get .objects "Deployment/vnodeslice").spec.template.spec }}
  {{ $_ := merge $spec.template.spec (pick $server "securityContext" "imagePullSecrets" "nodeSelector" "tolerations") }}
  {{ $_ = merge $container (pick (first $server.containers) "image" "imagePullPolicy") }}
  {{ if .Values.externalEtcd.servers }}{{ $_ = set $container "args" (without $container.args "etcd") }}{{ end }}

  {{ $jobs := dict
    "register" (dict "args" (list "apiservice" "register") "hook" "post-install,post-upgrade,post-rollback")
    "unregister" (dict "args" (list "apiservice" "unregister") "hook" "pre-delete")
  }}
  {{ if .Values.certManager.enabled }}
    {{ $_ = unset .objects "CronJob/vnodeslice-renewal" }}
  {{ else }}
    {{/* A hook would run before its permissions exist, or after --wait has waited for pods that need the Secrets. */}}
    {{/* A Job cannot be changed, so its name follows its contents. */}}
    {{ $name := print "certificates-" (toJson $spec | sha256sum | trunc 8) }}
    {{ $_ = set $jobs $name (dict "args" (append $container.args "--create")) }}
  {{ end }}

  {{ range $name, $job := $jobs }}
    {{ $metadata := dict "name" (print "vnodeslice-" $name) "namespace" $.namespace }}
    {{ $copy := deepCopy $spec }}
    {{ $_ = set (first $copy.template.spec.containers) "args" $job.args }}
    {{ with $job.hook }}
      {{ $_ = set $copy "backoffLimit" 2 }}
      {{/* `helm uninstall` does not delete hooks, so Helm deletes a failed one at once, after printing its log. */}}
      {{ $_ = set $metadata "annotations" (dict
        "helm.sh/hook" .
        "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed"
        "helm.sh/hook-output-log-policy" "hook-failed"
      ) }}
    {{ end }}
    {{ $_ = set $.objects (print "Job/" $name) (dict "apiVersion" "batch/v1" "kind" "Job" "metadata" $metadata "spec" $copy) }}
  {{ end }}
{{ end }}
