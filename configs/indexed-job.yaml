# kubectl apply -f indexed-job.yaml
# Pod 0 hosts the rendezvous. The headless Service gives it the name train-0.train.
# If the script saves to a volume and resumes, add --recycle-at=90% and --checkpoint-dir (docs/guide.md).
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0  # rankrun restarts the ranks, and all pods end with one status
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 40  # more than --shutdown-timeout
      containers:
        - name: train
          image: train:latest  # see the Dockerfile
          command: [rankrun, --nnodes=2, "--node-rank=$(JOB_COMPLETION_INDEX)", --master-addr=train-0.train,
                    --nproc-per-node=gpu, --unattended, train.py]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            limits: {nvidia.com/gpu: 8, memory: 512Gi}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
