# A sharded controller of ConfigMaps, to copy for your own. Set your namespace and image here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default
resources:
  - controller.yaml
