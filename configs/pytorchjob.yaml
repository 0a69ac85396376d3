# kubectl apply -f pytorchjob.yaml, with Kubeflow's training operator.
# It sets PET_NNODES, PET_NODE_RANK, PET_NPROC_PER_NODE, PET_MASTER_ADDR and PET_MASTER_PORT, which
# rankrun reads as torchrun does.
# If the script saves to a volume and resumes, add --recycle-at=90% and --checkpoint-dir (docs/guide.md).
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: train}
spec:
  nprocPerNode: gpu
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          terminationGracePeriodSeconds: 40  # more than --shutdown-timeout
          containers:
            - name: pytorch
              image: train:latest  # see the Dockerfile
              command: [rankrun, train.py]
              env:
                - {name: RANKRUN_UNATTENDED, value: "1"}
              resources:
                limits: {nvidia.com/gpu: 8, memory: 512Gi}
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
          volumes: [{name: shm, emptyDir: {medium: Memory}}]
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
