# yaml-language-server: $schema=schemas/job.json
#
# Keep a serving copy of the newest finished checkpoint of a training run.
#   RUN=s3://runs/llama MODELS=s3://models/llama ray-reshard run training-to-serving.yaml --watch 5m

source: "${RUN}/step_{step}"
select: latest

targets:
  # One file per GPU, which vLLM loads with load_format="sharded_state".
  - path: "${MODELS}/serving/{step}"
    to: vllm
    tp: 4
    dtype: bf16
    # A run that has diverged fails here, and never reaches the servers.
    check_finite: true
