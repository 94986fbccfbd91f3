# A sharded controller of ConfigMaps, to copy for your own. Set the namespace here, and your image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default
resources:
  - controller.yaml
