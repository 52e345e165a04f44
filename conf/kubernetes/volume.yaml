# For run folders and checkpoints. Any pod may come to write them, so all must see the same files.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paceline-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
