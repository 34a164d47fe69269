# Start the RayJob every night. This needs the RayCronJob feature gate of the KubeRay operator.
# Runs may overlap, which is safe: each target is claimed by one of them.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: ray-reshard-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  jobTemplate:
    entrypoint: ray-reshard run configs/nightly.yaml
    shutdownAfterJobFinishes: true
    ttlSecondsAfterFinished: 120
    # A retry gets a new cluster, and resumes from the journal beside each target.
    backoffLimit: 2
    rayClusterSpec:
      rayVersion: "2.61.0"
      authOptions: {mode: token}
      # Tasks that wait in Ray's queue make the autoscaler add workers.
      enableInTreeAutoscaling: true
      autoscalerOptions: {idleTimeoutSeconds: 60}
      headGroupSpec:
        # The head plans, and moves no weights.
        rayStartParams: {num-cpus: "0"}
        template:
          spec:
            containers:
              - name: head
                image: ray-reshard:0.1.0
                envFrom: &environment
                  - configMapRef: {name: ray-reshard}
                  - secretRef: {name: ray-reshard-s3, optional: true}
                resources:
                  limits: {cpu: "2", memory: 8Gi}
      workerGroupSpecs:
        - groupName: workers
          replicas: 0
          minReplicas: 0
          maxReplicas: 16
          # Weights never pass through the object store, so it can be small.
          rayStartParams: {object-store-memory: "268435456"}
          template:
            spec:
              containers:
                - name: worker
                  image: ray-reshard:0.1.0
                  envFrom: *environment
                  # Each core runs one task, with the job's `memory` for its buffers.
                  resources:
                    limits: {cpu: "8", memory: 16Gi}
