# For your own image of etcd 3.6 or later. List this folder under `components:`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: StatefulSet, name: vnodeslice-etcd}
