# The server and its etcd. They need the Secrets vnodeslice-serving, vnodeslice-etcd and vnodeslice-etcd-client,
# which `vnodeslice install` or the cert-manager overlay creates. Set your image with `images:`.
#
# The chart and `vnodeslice install` read `resources` here and nothing else, so keep this a plain list.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - user-roles.yaml
  - flowcontrol.yaml
  - etcd.yaml
  - etcd-rollout.yaml
  - server.yaml
  - apiservice.yaml
