# There is one CA for the server and one for etcd. Each keeps its key when it is renewed, so that the
# certificates that it has signed stay trusted.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: vnodeslice-self-signed
  namespace: vnodeslice-system
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vnodeslice-serving-issuer
  namespace: vnodeslice-system
spec:
  secretName: vnodeslice-serving-issuer
  commonName: vnodeslice-serving-issuer
  isCA: true
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: vnodeslice-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: vnodeslice-serving-issuer
  namespace: vnodeslice-system
spec:
  ca: {secretName: vnodeslice-serving-issuer}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vnodeslice-etcd-issuer
  namespace: vnodeslice-system
spec:
  secretName: vnodeslice-etcd-issuer
  commonName: vnodeslice-etcd-issuer
  isCA: true
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: vnodeslice-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: vnodeslice-etcd-issuer
  namespace: vnodeslice-system
spec:
  ca: {secretName: vnodeslice-etcd-issuer}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vnodeslice-serving
  namespace: vnodeslice-system
spec:
  secretName: vnodeslice-serving
  commonName: vnodeslice
  duration: 8760h
  usages: [digital signature, server auth]
  dnsNames:
    - vnodeslice.vnodeslice-system.svc
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: vnodeslice-serving-issuer}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vnodeslice-etcd
  namespace: vnodeslice-system
spec:
  secretName: vnodeslice-etcd
  commonName: vnodeslice-etcd
  duration: 8760h
  usages: [digital signature, server auth, client auth]
  dnsNames:
    - vnodeslice-etcd-0.vnodeslice-etcd.vnodeslice-system.svc
    - vnodeslice-etcd-1.vnodeslice-etcd.vnodeslice-system.svc
    - vnodeslice-etcd-2.vnodeslice-etcd.vnodeslice-system.svc
    - localhost
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: vnodeslice-etcd-issuer}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vnodeslice-etcd-client
  namespace: vnodeslice-system
spec:
  secretName: vnodeslice-etcd-client
  commonName: vnodeslice-etcd-client
  duration: 8760h
  usages: [digital signature, client auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: vnodeslice-etcd-issuer}
