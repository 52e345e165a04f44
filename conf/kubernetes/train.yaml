# `paceline train` on 3 pods, each a worker and a shard. Create secret.yaml and volume.yaml first.
apiVersion: v1
kind: Service
metadata:
  name: paceline-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: paceline-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: paceline-train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  podReplacementPolicy: Failed # A replacement starts once the old pod is gone.
  backoffLimitPerIndex: 10
  podFailurePolicy:
    rules:
      - action: Ignore # Preemptions and drains do not count towards that limit.
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: paceline-train
      restartPolicy: Never
      terminationGracePeriodSeconds: 130 # For the step under way, and a checkpoint.
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 1000
      containers:
        - name: paceline
          image: paceline # Where you pushed it.
          command:
            - paceline
            - train
            - conf/fashion-mlp.toml
            - --out=/runs/first
            - --resume
            - --set=cluster.workers=3
            - --set=cluster.shards=3
            - --set=cluster.colocate=true
            - --set=cluster.join_seconds=600 # Pods wait for nodes and images.
          env:
            - name: WORLD_SIZE # As completions.
              value: "3"
            - name: MASTER_ADDR # JOB-0.SERVICE
              value: paceline-train-0.paceline-train
            - name: PACELINE_SECRET
              valueFrom:
                secretKeyRef: {name: paceline, key: secret}
            - name: PACELINE_CACHE
              value: /tmp/paceline
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            # limits:
            #   nvidia.com/gpu: 1
            #   rdma/rdma_shared_device_a: 1 # As your cluster's device plugin calls it.
          # securityContext: # RDMA locks memory, and only root keeps that right.
          #   runAsUser: 0
          #   capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: paceline-runs}
