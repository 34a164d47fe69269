#!/bin/sh
# Makes .venv-vllm: the Python files of four official wheels of vLLM, and what they import beyond
# the interop environment. Their own pins would bring a torch for GPUs. Run it from the root.
set -eu
environment=.venv-vllm
python=$environment/bin/python
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

.venv-interop/bin/python -m venv $environment
.venv-interop/bin/python -c "$packages" > "$($python -c "$packages")/interop.pth"
$python -m pip install --quiet --no-deps --no-compile apache-tvm-ffi==0.1.11 blake3==1.0.12 \
    cachetools==8.0.5 cbor2==6.3.0 cloudpickle==3.1.3 compressed-tensors==0.20.1 diskcache==5.6.4 \
    fastapi==0.136.3 gguf==0.19.0 jiter==0.21.0 llguidance==1.7.6 loguru==0.8.0 \
    mistral_common==1.13.1 openai==3.76.1 openai-harmony==0.0.8 orjson==3.13.0 \
    partial-json-parser==0.2.1.1.post7 prometheus_client==0.27.0 pybase64==1.5.4 \
    pycountry==26.2.16 pydantic-extra-types==2.11.1 python-json-logger==4.2.0 pyzmq==27.3.0 \
    sentencepiece==0.2.3 sniffio==1.3.1 starlette==1.11.2 tiktoken==0.14.0 uvloop==0.24.0 \
    xgrammar==0.2.9

for version in 0.20.2 0.32.0 0.35.0 0.36.0; do
    folder=$environment/releases/${version%.*}
    rm -rf "$folder"
    $python -m pip download --quiet --no-deps --only-binary :all: --dest "$folder" vllm==$version
    $python - "$folder"/*.whl <<'PYTHON'
import pathlib, sys, zipfile

wheel = pathlib.Path(sys.argv[1])
with zipfile.ZipFile(wheel) as archive:
    wanted = [name for name in archive.namelist() if name.endswith((".py", ".json", "METADATA"))]
    archive.extractall(wheel.parent, wanted)
wheel.unlink()
PYTHON
done
