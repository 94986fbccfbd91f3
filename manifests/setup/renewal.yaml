# Renews each certificate in the last third of its life. The server and etcd reload them without a restart.
# The other Jobs are made from this template, and all take their image, identity and nodes from the server's pod.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: vnodeslice-renewal
  namespace: vnodeslice-system
spec:
  schedule: "17 3 * * *"
  # A run whose pod never started must not hold back later runs.
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      template:
        metadata:
          labels:
            # With the name `vnodeslice`, the NetworkPolicy would let these pods reach etcd.
            app.kubernetes.io/name: vnodeslice-setup
        spec:
          serviceAccountName: vnodeslice-setup
          enableServiceLinks: false
          restartPolicy: Never
          containers:
            - name: setup
              command: [vnodeslice]
              args: [certs, renew, serving, etcd]
              terminationMessagePolicy: FallbackToLogsOnError
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 256Mi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
