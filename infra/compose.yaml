# Ray and MinIO on one machine, to try jobs on. docs/reference/clusters.md has the commands.
name: ray-reshard

x-node: &node
  image: ray-reshard:0.1.0
  pull_policy: never
  shm_size: 512mb
  environment: &environment
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Set RAY_AUTH_TOKEN to a random string.}
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: ray-reshard
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?Set MINIO_PASSWORD to 8 or more characters.}
    AWS_DEFAULT_REGION: us-east-1
    RUN: s3://runs/llama
    MODELS: s3://models/llama

services:
  minio:
    image: ${MINIO_IMAGE:-minio/minio}
    # A folder at the top of MinIO's drive is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/runs /data/models && exec minio server /data]
    environment:
      MINIO_ROOT_USER: ray-reshard
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD}
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["objects:/data"]

  head:
    <<: *node
    command: >-
      ray start --head --port=6379 --num-cpus=0 --object-store-memory=268435456
      --dashboard-host=0.0.0.0 --metrics-export-port=8080 --block
    ports: ["127.0.0.1:8265:8265", "127.0.0.1:8080:8080"]
    depends_on: [minio]
    healthcheck:
      test: [CMD, ray, job, list, --address, "http://127.0.0.1:8265"]
      interval: 10s
      retries: 12

  worker:
    <<: *node
    command: ray start --address=head:6379 --num-cpus=2 --object-store-memory=268435456 --block
    deploy: {replicas: 2}
    depends_on:
      head: {condition: service_healthy}

  job:
    <<: *node
    profiles: [job]
    command: [ray, job, submit, --, ray-reshard, run, configs/nightly.yaml]
    environment:
      <<: *environment
      RAY_API_SERVER_ADDRESS: http://head:8265
    depends_on: [worker]

volumes:
  objects:
