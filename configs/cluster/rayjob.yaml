# A KubeRay job. Build and push the image of the Dockerfile beside this file, and name it below.
# Put rows.jsonl on a volume claimed as `shardline-work`, then: kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardline
spec:
  entrypoint: >-
    python /opt/shardline/submit.py quantize Qwen/Qwen3-32B
    --data /volume/rows.jsonl --out /volume/Qwen3-32B-W4A16 --workers 16 --wait 1800
  # If the head is lost, a new cluster runs the same command, which resumes from the volume.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_REGISTRY/shardline
              env:
                # For gated models. The driver hands it to its workers.
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hf-token, key: token, optional: true}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: work, mountPath: /volume}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: shardline-work}
    workerGroupSpecs:
      # These need no volume: they fetch their shards, and send results to the head.
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8", ephemeral-storage: 500Gi}
