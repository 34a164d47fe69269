# The nightly schedule with no alpha feature: a standing cluster, which has no workers while it
# is idle, and a CronJob that submits to it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray-reshard
spec:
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
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ray-reshard-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: ray-reshard:0.1.0
              # This follows the job's log, and fails if the job does.
              command: [ray, job, submit, --, ray-reshard, run, configs/nightly.yaml]
              env:
                - name: RAY_API_SERVER_ADDRESS
                  value: http://ray-reshard-head-svc:8265
                # KubeRay makes this Secret, under the cluster's name.
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: ray-reshard, key: auth_token}
              resources:
                limits: {cpu: 500m, memory: 512Mi}
