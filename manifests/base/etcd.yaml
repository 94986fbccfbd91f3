# The server's own etcd. The sandbox runs its etcd with these same arguments.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vnodeslice-etcd
  namespace: vnodeslice-system
  annotations:
    # The etcd that the Dockerfile ships, or `custom` for your own image. While this stays the same, the chart and
    # `vnodeslice install` leave a running etcd on the image that it has.
    loadbalance.k8s.io/etcd-version: 3.5.30
spec:
  # This count is fixed, because --initial-cluster and the certificate list every member.
  replicas: 3
  serviceName: vnodeslice-etcd
  # Start the pods together, because no member is ready until there is a quorum.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vnodeslice
        app.kubernetes.io/component: etcd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vnodeslice
              app.kubernetes.io/component: etcd
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: vnodeslice
              app.kubernetes.io/component: etcd
      containers:
        - name: etcd
          image: vnodeslice
          # The names of these flags depend on etcd's version. See overlays/etcd-3.6.
          command:
            - etcd
            - --experimental-corrupt-check-time=15m
            - --experimental-enable-lease-checkpoint=true
            - --experimental-enable-lease-checkpoint-persist=true
          args:
            - --name=$(POD_NAME)
            # These are subfolders of the mount points, because etcd creates them by renaming.
            - --data-dir=/var/lib/etcd/data
            - --wal-dir=/var/lib/etcd-wal/wal
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD_NAME).vnodeslice-etcd.vnodeslice-system.svc:2379
            - --initial-advertise-peer-urls=https://$(POD_NAME).vnodeslice-etcd.vnodeslice-system.svc:2380
            - "--initial-cluster=\
              vnodeslice-etcd-0=https://vnodeslice-etcd-0.vnodeslice-etcd.vnodeslice-system.svc:2380,\
              vnodeslice-etcd-1=https://vnodeslice-etcd-1.vnodeslice-etcd.vnodeslice-system.svc:2380,\
              vnodeslice-etcd-2=https://vnodeslice-etcd-2.vnodeslice-etcd.vnodeslice-system.svc:2380"
            - --cert-file=/var/run/vnodeslice/etcd/tls.crt
            - --key-file=/var/run/vnodeslice/etcd/tls.key
            - --trusted-ca-file=/var/run/vnodeslice/etcd/ca.crt
            - --client-cert-auth=true
            - --peer-cert-file=/var/run/vnodeslice/etcd/tls.crt
            - --peer-key-file=/var/run/vnodeslice/etcd/tls.key
            - --peer-trusted-ca-file=/var/run/vnodeslice/etcd/ca.crt
            - --peer-client-cert-auth=true
            # The same CA signs the server's client certificate, which must not be accepted as a peer's.
            - --peer-cert-allowed-cn=vnodeslice-etcd
            - --logger=zap
            - --quota-backend-bytes=8589934592
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention=5m
            - --heartbeat-interval=250
            - --election-timeout=1250
            - --max-request-bytes=33554432
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          envFrom:
            # This exists only while a lost member is being replaced. See docs/operations/runbooks.md.
            - configMapRef: {name: vnodeslice-etcd-rejoin, optional: true}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # Neither path fails when etcd is out of space, since it still renews leases in that state.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 8
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 200m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: wal, mountPath: /var/lib/etcd-wal}
            - {name: certificates, mountPath: /var/run/vnodeslice/etcd, readOnly: true}
      volumes:
        - name: certificates
          secret: {secretName: vnodeslice-etcd, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # This is at least twice the quota, because defragmenting copies the database.
          requests: {storage: 20Gi}
    - metadata:
        name: wal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vnodeslice-etcd
  namespace: vnodeslice-system
  labels:
    app.kubernetes.io/name: vnodeslice
    app.kubernetes.io/component: etcd
spec:
  clusterIP: None
  # Members must find each other before any is ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: vnodeslice
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vnodeslice-etcd
  namespace: vnodeslice-system
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: etcd
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vnodeslice-etcd
  namespace: vnodeslice-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vnodeslice
      app.kubernetes.io/component: etcd
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: vnodeslice
      ports:
        - port: 2379
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: vnodeslice
              app.kubernetes.io/component: etcd
      ports:
        - port: 2380
