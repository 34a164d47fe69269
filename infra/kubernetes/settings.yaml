# What configs/nightly.yaml reads from the environment. Apply this before the other files.
#
# Pods reach S3 through the role of their node or service account, or through a Secret:
#   kubectl create secret generic ray-reshard-s3 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-reshard
data:
  RUN: s3://runs/llama
  MODELS: s3://models/llama
  AWS_DEFAULT_REGION: us-east-1
