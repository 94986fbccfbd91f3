apiVersion: v1
kind: Secret
metadata: {name: greeting, namespace: shared-secrets}
stringData: {text: hello}
---
apiVersion: example.com/v1
kind: SharedSecret
metadata: {name: greeting}
spec:
  source: {namespace: shared-secrets, name: greeting}
  namespaceSelector: kubernetes.io/metadata.name=default
