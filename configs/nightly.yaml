# yaml-language-server: $schema=schemas/job.json
#
# Convert every thousandth step on a Ray cluster. The files in infra/ run this job.
#   RUN=s3://runs/llama MODELS=s3://models/llama ray-reshard run nightly.yaml

source: "${RUN}/step_{step}"
select: {every: 1000}

# Options of convert here hold for every target.
ray: auto
memory: 1GiB
dtype: bf16

targets:
  - {path: "${MODELS}/evaluation/{step}", to: hf}
  - {path: "${MODELS}/serving/{step}", to: vllm, tp: 4}
