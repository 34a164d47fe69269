# yaml-language-server: $schema=schemas/job.json
#
# Go on with a run on another number of GPUs. Weights, optimizer state and step counts keep
# every bit, and no knowledge of the model is needed.
#   RUN=/data/llama RESUMED=/data/llama-48 GPUS=48 ray-reshard run resume-on-another-size.yaml

# A save that the end of the old run cut short is passed over for the one before it.
source: "${RUN}/step_{step}"
select: latest

targets:
  # PyTorch's distributed checkpoint, cut as FSDP2 cuts it, so each rank reads one file.
  - path: "${RESUMED}/step_{step}"
    to: dcp
    fsdp: "${GPUS}"
