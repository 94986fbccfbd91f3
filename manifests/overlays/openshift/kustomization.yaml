# OpenShift assigns user and group ids, and refuses pods that choose their own. List this folder under `components:`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: Deployment|StatefulSet
      name: vnodeslice|vnodeslice-etcd
    patch: |
      - {op: remove, path: /spec/template/spec/securityContext/runAsUser}
      - {op: remove, path: /spec/template/spec/securityContext/runAsGroup}
      - {op: remove, path: /spec/template/spec/securityContext/fsGroup}
