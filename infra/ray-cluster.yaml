# An autoscaling cluster on EC2, for Ray's cluster launcher. docs/reference/clusters.md has the commands.
cluster_name: ray-reshard
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  # Push the image of infra/Dockerfile to a registry that the nodes can pull from.
  image: ray-reshard:0.1.0
  container_name: ray-reshard

head_node_type: head
available_node_types:
  head:
    # The head plans, and moves no weights.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Needs infra/s3-policy.json, and the launcher's own rights to start workers.
      IamInstanceProfile: {Name: ray-reshard-head}
  worker:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      # The network sets the speed. A lost spot node costs only its running tasks.
      InstanceType: m6in.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      # Needs infra/s3-policy.json.
      IamInstanceProfile: {Name: ray-reshard-worker}

# Every node needs the same token as the machine that submits jobs.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# The image has all that is needed. The launcher's default would install the newest boto3, whose
# botocore is past the pin of aiobotocore, through which S3 is read.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - cd /app && ray start --head --port=6379 --metrics-export-port=8080 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - cd /app && ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
