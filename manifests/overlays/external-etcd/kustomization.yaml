# Use an etcd that you run yourself. Set ETCD_SERVERS below, and put its CA and a client certificate for it
# in the Secret vnodeslice-etcd-client, as ca.crt, tls.crt and tls.key.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target:
      name: vnodeslice-etcd
    patch: |
      $patch: delete
      apiVersion: v1
      kind: Any
      metadata:
        name: vnodeslice-etcd
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: vnodeslice
        namespace: vnodeslice-system
      spec:
        template:
          spec:
            containers:
              - name: server
                env:
                  - name: ETCD_SERVERS
                    value: https://etcd-0.example:2379,https://etcd-1.example:2379,https://etcd-2.example:2379
