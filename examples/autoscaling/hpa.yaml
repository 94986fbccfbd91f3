# Scales the controller of manifests/workload so that 60% of its workers are busy. Its Ring needs
# `balanceBy: Load`, and its Deployment should then omit `replicas`.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: web-controller
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web-controller}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: External
      external:
        metric:
          name: vnodeslice_ring_utilization
          selector:
            matchLabels: {ring: web}
        target: {type: Value, value: 600m}
  behavior:
    # A new member starts by reconciling every key that it receives, which looks like load.
    scaleUp:
      stabilizationWindowSeconds: 60
