# yaml-language-server: $schema=schemas/job.json
#
# Read from one S3 service and write to another, each with its own keys.

source: "${RUN}/step_{step}"
select: all

# These go to s3fs. Keys come from the environment, so that this file can be committed.
source_storage:
  endpoint_url: "${TRAINING_ENDPOINT}"
  key: "${TRAINING_KEY}"
  secret: "${TRAINING_SECRET}"
target_storage:
  endpoint_url: "${ARCHIVE_ENDPOINT}"
  key: "${ARCHIVE_KEY}"
  secret: "${ARCHIVE_SECRET}"

targets:
  # A relative path starts at this file.
  - {path: "${MODELS}/{step}", layout: layouts/tp2.yaml}
