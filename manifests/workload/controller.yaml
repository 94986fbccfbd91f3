# For another namespace than `default`, set it in kustomization.yaml and use `kubectl apply -k`.
apiVersion: loadbalance.k8s.io/v1
kind: Ring
metadata:
  name: web
  namespace: default
spec:
  slices: 256
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: web-controller
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: web-controller-member
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vnodeslice-member
subjects:
  - kind: ServiceAccount
    name: web-controller
    namespace: default
---
# The permissions for the objects that this controller reconciles, and for request.event. Add get, list and watch
# for each resource that it reads with watch=True.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: web-controller
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: web-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: web-controller
subjects:
  - kind: ServiceAccount
    name: web-controller
    namespace: default
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web-controller
  namespace: default
spec:
  replicas: 3
  strategy:
    # A surge pod takes over the old pod's slices, so the other members' caches do not have to grow.
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: web-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: web-controller
    spec:
      serviceAccountName: web-controller
      # This must exceed the controller's shutdown_timeout, so that it has time to hand off its slices.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        # Remove this on OpenShift, which assigns the id.
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: web-controller
      containers:
        # The image runs Controller(ring="web", resource="v1/configmaps", health_port=8080, ...).run() as PID 1.
        # Do not wrap it in a shell, which would not forward SIGTERM.
        - name: controller
          image: web-controller
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: health, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # Leave room for the slices of a member that dies.
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: web-controller
  namespace: default
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: web-controller
