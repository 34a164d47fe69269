# yaml-language-server: $schema=schemas/job.json
#
# Make one checkpoint into a folder that transformers loads and that can be uploaded to the Hub.
#   CHECKPOINT=/data/llama/step_900 BASE_MODEL=/data/llama-base RELEASE=/data/release \
#     ray-reshard run publish-to-hugging-face.yaml

source: "${CHECKPOINT}"
# A trainer's checkpoint seldom has config.json and the tokenizer. They come from this folder.
config: "${BASE_MODEL}"

targets:
  - path: "${RELEASE}"
    to: hf
    dtype: bf16
    max_shard_size: 5GB
    check_finite: true
    check_replicas: true
