apiVersion: apps/v1
kind: Deployment
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
spec:
  # Keep at least two. While none is available, every member pauses and no namespace can finish deleting.
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vnodeslice
        app.kubernetes.io/component: server
    spec:
      serviceAccountName: vnodeslice
      enableServiceLinks: false
      # This covers the shutdown delay, 10 s to close watches and 10 s for requests in flight, with a margin.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vnodeslice
              app.kubernetes.io/component: server
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vnodeslice
              app.kubernetes.io/component: server
      containers:
        - name: server
          image: vnodeslice
          command: [vnodeslice, serve]
          args:
            - --bind-address=0.0.0.0
            - --secure-port=8443
            - --tls-cert-file=/var/run/vnodeslice/serving/tls.crt
            - --tls-private-key-file=/var/run/vnodeslice/serving/tls.key
            - --etcd-servers=$(ETCD_SERVERS)
            - --etcd-cafile=/var/run/vnodeslice/etcd-client/ca.crt
            - --etcd-certfile=/var/run/vnodeslice/etcd-client/tls.crt
            - --etcd-keyfile=/var/run/vnodeslice/etcd-client/tls.key
            # This gives the Service time to stop sending connections to the pod.
            - --shutdown-delay-seconds=5
          env:
            - name: ETCD_SERVERS
              value: "https://vnodeslice-etcd-0.vnodeslice-etcd.vnodeslice-system.svc:2379,\
                https://vnodeslice-etcd-1.vnodeslice-etcd.vnodeslice-system.svc:2379,\
                https://vnodeslice-etcd-2.vnodeslice-etcd.vnodeslice-system.svc:2379"
          ports:
            - name: https
              containerPort: 8443
          startupProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            # There is no CPU limit, because throttling would delay heartbeats.
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: serving, mountPath: /var/run/vnodeslice/serving, readOnly: true}
            - {name: etcd-client, mountPath: /var/run/vnodeslice/etcd-client, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: serving
          secret: {secretName: vnodeslice-serving, defaultMode: 288} # 0440
        - name: etcd-client
          secret: {secretName: vnodeslice-etcd-client, defaultMode: 288}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
  labels:
    app.kubernetes.io/name: vnodeslice
    app.kubernetes.io/component: server
spec:
  selector:
    app.kubernetes.io/name: vnodeslice
    app.kubernetes.io/component: server
  ports:
    - name: https
      port: 443
      targetPort: https
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: server
---
# Allows only the TLS port, but from any source, because no portable selector matches kube-apiserver.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: server
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8443
