#!/bin/sh
# Puts bitsandbytes and ModelOpt beside the interop environment's packages, where peft and
# transformers do not find them and so behave as before. Run it from the repository's root.
set -eu
.venv-interop/bin/python -m pip install --quiet --upgrade --no-deps \
    --target .venv-interop/quantisers bitsandbytes==0.51.0 nvidia-modelopt==0.49.0 \
    antlr4-python3-runtime==4.9.3 nvidia-ml-py==13.620.70 omegaconf==2.3.0 'pulp<4'
