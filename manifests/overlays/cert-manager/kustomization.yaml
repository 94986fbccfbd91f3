# Let cert-manager issue and renew the certificates, and fill in the APIService's caBundle.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - certificates.yaml
patches:
  - patch: |
      apiVersion: apiregistration.k8s.io/v1
      kind: APIService
      metadata:
        name: v1.loadbalance.k8s.io
        annotations:
          cert-manager.io/inject-ca-from: vnodeslice-system/vnodeslice-serving
