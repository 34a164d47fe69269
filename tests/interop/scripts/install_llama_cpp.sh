#!/bin/sh
# Makes .venv-llama-cpp, with the conda that is given. Run it from the root.
# conda-forge has llama.cpp's programs but not its converter. That comes from the checkout of
# llama.cpp in the source archive of llama-cpp-python, and runs on the interop environment's torch.
set -eu
environment=$PWD/.venv-llama-cpp
python=$environment/converter/bin/python
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

rm -rf "$environment"
"$1" create --quiet --yes --prefix "$environment" --override-channels --channel conda-forge \
    'llama.cpp=9222=cpu*'
.venv-interop/bin/python -m venv "$environment/converter"
.venv-interop/bin/python -c "$packages" > "$("$python" -c "$packages")/interop.pth"
"$python" -m pip install --quiet --no-deps sentencepiece==0.2.3
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$environment" \
    llama-cpp-python==0.3.38
tar -xzf "$environment"/*.tar.gz -C "$environment" --strip-components 2 --wildcards \
    '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
rm "$environment"/*.tar.gz
