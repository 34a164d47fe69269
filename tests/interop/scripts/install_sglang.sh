#!/bin/sh
# Makes .venv-sglang: SGLang's official wheel, and what its loader imports beyond the interop
# environment. Its own pins would bring a torch for GPUs. Run it from the root.
set -eu
python=.venv-sglang/bin/python
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

.venv-interop/bin/python -m venv .venv-sglang
.venv-interop/bin/python -c "$packages" > "$($python -c "$packages")/interop.pth"
$python -m pip install --quiet --no-deps --no-compile \
    apache-tvm-ffi==0.1.11 distro==1.9.0 fastapi==0.136.3 gguf==0.19.0 jiter==0.21.0 \
    meteorjson==3.13.0 openai==2.8.0 orjson==3.13.0 partial-json-parser==0.2.1.1.post7 \
    pybase64==1.5.4 pyzmq==27.3.0 sentencepiece==0.2.3 sglang==1.0.1 sniffio==1.3.1 \
    starlette==1.11.2 triton==3.9.0
