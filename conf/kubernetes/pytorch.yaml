# A PyTorch script on 3 pods, with no torchrun. Create secret.yaml and volume.yaml first.
apiVersion: v1
kind: Service
metadata:
  name: paceline-pytorch
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: paceline-pytorch
---
apiVersion: batch/v1
kind: Job
metadata:
  name: paceline-pytorch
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
      subdomain: paceline-pytorch
      restartPolicy: Never
      terminationGracePeriodSeconds: 130 # For the step under way, and a checkpoint.
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 1000
      containers:
        - name: paceline
          image: paceline-pytorch # Where you pushed it.
          command:
            - python
            - kubernetes_mnist.py
            - /runs/mnist
          env:
            - name: WORLD_SIZE # As completions.
              value: "3"
            - name: MASTER_ADDR # JOB-0.SERVICE
              value: paceline-pytorch-0.paceline-pytorch
            - name: PACELINE_SECRET
              valueFrom:
                secretKeyRef: {name: paceline, key: secret}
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
            # - {name: shm, mountPath: /dev/shm} # For a DataLoader's workers. Paceline does not use it.
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: paceline-runs}
        # - name: shm
        #   emptyDir: {medium: Memory}
