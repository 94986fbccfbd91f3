# etcd 3.6 renamed these flags, and 3.7 knows only the new names. `vnodeslice install --patch` takes this file too.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vnodeslice-etcd
spec:
  template:
    spec:
      containers:
        - name: etcd
          command:
            - etcd
            - --corrupt-check-time=15m
            - --feature-gates=LeaseCheckpoint=true,LeaseCheckpointPersist=true
