# A job for KubeRay 1.5.1 or later. Build and push the image of the Dockerfile beside this file, and
# name it and your bucket below. Then:
#
#   kubectl create secret generic shardline --from-env-file=credentials.env
#   kubectl apply -f rayjob.yaml
#
# The secret has the bucket's variables, such as AWS_REGION and its keys, and HF_TOKEN for a gated
# model. Only the head gets it: the driver lends its workers what they need.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardline
spec:
  entrypoint: >-
    python /opt/shardline/submit.py quantize Qwen/Qwen3-32B
    --data s3://YOUR_BUCKET/rows.jsonl --out s3://YOUR_BUCKET/Qwen3-32B-W4A16
    --device cuda --workers 16 --wait 1800
  # If the head is lost, a new cluster runs the same command, which resumes from the bucket.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray's head does not start without a token, and KubeRay makes one only if it is asked to.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true", object-store-memory: "2000000000"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image YOUR_REGISTRY/shardline
              envFrom:
                - secretRef: {name: shardline, optional: true}
              resources:
                limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 50Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {object-store-memory: "4000000000"}
        template:
          spec:
            restartPolicy: Never
            # When a spot node is taken, Ray drains its pod, and the run commits what is finished.
            terminationGracePeriodSeconds: 100
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90"}
                  - {name: TMPDIR, value: /scratch}
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8", ephemeral-storage: 500Gi}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}  # NCCL's, and Ray's object store
                  - {name: scratch, mountPath: /scratch}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 32Gi}
              - name: scratch
                emptyDir: {sizeLimit: 450Gi}
