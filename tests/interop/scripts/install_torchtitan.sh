#!/bin/sh
# Puts three releases of torchtitan beside the interop environment's packages, without their
# dependencies, which would replace its torch. Run it from the repository's root.
set -eu
install() {
    folder=.venv-interop/torchtitan/$1
    shift
    .venv-interop/bin/python -m pip install --quiet --upgrade --no-deps --target "$folder" "$@"
}
install 0.2 torchtitan==0.2.2
install 0.3 torchtitan==0.3.0
install 0.4 torchtitan==0.4.0
install common attn-gym==0.0.17 docstring_parser==0.18.0 spmd_types==0.3.1 \
    torch_checkpointing==0.1.1 torch_remat==0.2.2 typeguard==4.7.0 tyro==1.0.17
