PYTHON ?= python3
BIN := .venv/bin
MODEL := hf://HuggingFaceTB/SmolLM2-135M-Instruct
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

# Keep Ray, MinIO and the AWS clients on the loopback device. The remaining setting, a HOME
# with a Ray bootstrap file, is made by `--ray local` and by the tests themselves.
export RAY_USAGE_STATS_ENABLED := 0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER := 0
export AWS_EC2_METADATA_DISABLED := true
export MINIO_UPDATE := off
export NO_GCE_CHECK := true

.PHONY: demo quick reference test test-versions test-interop golden vllm-sweep quantised-sweep serving-table type-table type-sweep route-sweep adapter-sweep resume-sweep lint bench bytecode tools

demo: bytecode
	rm -rf demo
	$(BIN)/python -m examples.demo $(MODEL)

test: .venv/.test bytecode tools .tools/azurite/.ready
	$(BIN)/pytest --ignore tests/interop -n 2 --dist loadgroup $(ARGS)

# The main paths, with no Ray cluster and no framework.
MAIN_PATHS := tests/cli tests/core tests/discovery tests/sharding tests/stages \
    tests/api/test_any_layout.py tests/compute/test_adapters.py tests/compute/test_recorded_bits.py \
    tests/frameworks/test_cases.py tests/frameworks/test_megatron.py tests/model/test_degrees.py \
    tests/model/test_checked_last.py tests/project/test_imports.py tests/project/test_options.py

quick: .venv/.test bytecode
	$(BIN)/ruff check .
	$(BIN)/pytest -q -n 2 --dist loadgroup $(MAIN_PATHS) $(ARGS)

reference: .venv/.test
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m scripts.serving_page
	$(BIN)/python -m ray_reshard.jobs.schemas configs/schemas

# What leans most on the dependencies: S3, Ray, casts, the command line and job files.
DEPENDENT := tests/cli/test_commands.py tests/compute/test_quantize.py tests/frameworks/test_orbax.py \
    tests/jobs/test_job_file.py tests/kernels/test_casts.py tests/runtime/test_parquet.py \
    tests/runtime/test_ray.py tests/storage/test_hub_links.py tests/storage/test_part_copies.py \
    tests/project/test_install.py

test-versions: .venv-lowest/.ready .venv-newest/.ready tools
	.venv-lowest/bin/python -m pytest $(DEPENDENT) $(ARGS)
	.venv-newest/bin/python -m pytest $(DEPENDENT) $(ARGS)

# These start many groups of ranks, and are left to resume-sweep.
RESUMING := tests/interop/test_muon.py tests/interop/test_megatron_fsdp.py

test-interop: .venv-interop/.ready .venv-mindspore/.ready .venv-megatron/.ready .venv-vllm/.ready .venv-orbax/.ready \
    .venv-llama-cpp/.ready .venv-sglang/.ready bytecode tools
	.venv-interop/bin/python -m pytest tests/interop $(addprefix --ignore=,$(RESUMING)) $(ARGS)

resume-sweep: .venv-interop/.ready .venv-megatron/.ready
	.venv-interop/bin/python -m pytest $(RESUMING) $(ARGS)

golden: .venv-interop/.ready .venv-quant/.ready .venv-megatron/.ready .venv-vllm/.ready
	.venv-interop/bin/python -m tests.golden.making $(ARGS)
	.venv-quant/bin/python -m tests.support.merges

vllm-sweep: .venv-interop/.ready .venv-vllm/.ready tools
	SWEEP=1 .venv-interop/bin/python -m pytest tests/interop/test_vllm*.py $(ARGS)

quantised-sweep: .venv-interop/.ready .venv-vllm/.ready
	SWEEP=1 .venv-interop/bin/python -m pytest tests/interop/test_vllm_quantised.py $(ARGS)

serving-table: .venv-interop/.ready .venv-vllm/.ready
	.venv-interop/bin/python -m scripts.serving_table $(ARGS)
	.venv-interop/bin/python -m scripts.serving_page

type-table: .venv-interop/.ready
	.venv-interop/bin/python -m scripts.type_table $(ARGS)

type-sweep: .venv-interop/.ready
	.venv-interop/bin/python -m tests.support.type_sweep $(ARGS)

route-sweep: .venv/.test
	$(BIN)/python -m tests.support.routes $(or $(ARGS),5000)

adapter-sweep: .venv-interop/.ready
	.venv-interop/bin/python -m tests.support.adapter_sweep $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.test .venv-verl/.ready .venv-quant/.ready .venv-orbax/.ready .venv-interop/.ready .venv-mindspore/.ready .venv-vllm/.ready bytecode tools
	$(BIN)/python -m benchmarks $(ARGS)

# Without bytecode, every start takes about three times as long.
bytecode: .venv/.runtime
	@$(BIN)/python -m compileall -q ray_reshard

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --compile --editable .
	touch $@

.venv/.test: .venv/.runtime
	$(BIN)/pip install --quiet --compile --editable '.[test]'
	touch $@

TEST_TOOLS := hypothesis jsonschema psutil pytest pytest-timeout safetensors

.venv-lowest/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet --compile --editable '.[orbax,gcs,azure]' $(TEST_TOOLS) \
	    $$($(PYTHON) scripts/lowest_versions.py)
	touch $@

.venv-newest/.ready: pyproject.toml
	$(or $(CONDA),$(error Python 3.13 needs micromamba, mamba or conda)) create --quiet --yes \
	    --prefix $(CURDIR)/.venv-newest --override-channels --channel conda-forge python=3.13 pip
	.venv-newest/bin/python -m pip install --quiet --compile --editable '.[orbax,gcs,azure]' \
	    $(TEST_TOOLS)
	touch $@

.venv-interop/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install --quiet --compile --editable '.[interop]'
	tests/interop/scripts/install_torchtitan.sh
	tests/interop/scripts/install_quantisers.sh
	touch $@

# The peers of the benchmarks that compute or stream. They run on the newer transformers of .venv-interop.
.venv-quant/.ready: .venv-interop/.ready
	$(PYTHON) -m venv .venv-quant
	.venv-interop/bin/python -c 'import site; print(site.getsitepackages()[0])' \
	    > "$$(.venv-quant/bin/python -c 'import site; print(site.getsitepackages()[0])')/interop.pth"
	.venv-quant/bin/pip install --quiet --compile datasets immutables nvidia-ml-py pillow scipy sentencepiece
	.venv-quant/bin/pip install --quiet --compile --no-deps llmcompressor==0.15.0 mergekit==0.1.5 auto-round==0.16.1
	.venv-quant/bin/pip install --quiet --compile --no-deps runai-model-streamer==0.18.0 \
	    runai-model-streamer-s3==0.18.0 boto3 humanize s3transfer
	touch $@

# MindSpore needs older releases of numpy and safetensors than everything else.
.venv-mindspore/.ready:
	$(PYTHON) -m venv .venv-mindspore
	.venv-mindspore/bin/pip install --quiet --compile mindspore==2.10.0 'numpy<2' 'safetensors<0.7'
	touch $@

# Megatron's trainer needs Python 3.12, for which only conda-forge has a torch without CUDA.
.venv-megatron/.ready:
	$(or $(CONDA),$(error Megatron's environment needs micromamba, mamba or conda)) create --quiet \
	    --yes --prefix $(CURDIR)/.venv-megatron --override-channels --channel conda-forge \
	    python=3.12 pip 'pytorch=2.13.0=cpu*'
	.venv-megatron/bin/python -m pip install --quiet --compile megatron-core==0.21.0 einops \
	    omegaconf psutil pyyaml safetensors triton
	.venv-megatron/bin/python -m pip install --quiet --no-deps megatron-bridge==0.8.0 \
	    emerging-optimizers==0.3.0 absl-py
	touch $@

.venv-vllm/.ready: .venv-interop/.ready tests/interop/scripts/install_vllm.sh
	tests/interop/scripts/install_vllm.sh
	touch $@

.venv-llama-cpp/.ready: .venv-interop/.ready tests/interop/scripts/install_llama_cpp.sh
	tests/interop/scripts/install_llama_cpp.sh $(or $(CONDA),$(error llama.cpp needs micromamba, mamba or conda))
	touch $@

.venv-sglang/.ready: .venv-interop/.ready tests/interop/scripts/install_sglang.sh
	tests/interop/scripts/install_sglang.sh
	touch $@

# Only verl's merger and slime's converter run here, on the torch of .venv-interop.
.venv-verl/.ready: .venv-interop/.ready
	$(PYTHON) -m venv .venv-verl
	echo $(CURDIR)/.venv-interop/lib/*/site-packages > $$(echo .venv-verl/lib/*/site-packages)/interop.pth
	.venv-verl/bin/pip install --quiet transformers==5.10.4 'kernels<0.13' tensordict==0.10.0 codetiming omegaconf ray triton
	.venv-verl/bin/pip install --quiet --no-deps verl==0.9.1
	touch $@

.venv-orbax/.ready:
	$(PYTHON) -m venv .venv-orbax
	.venv-orbax/bin/pip install --quiet --no-compile orbax-checkpoint==0.12.13 jax==0.10.2
	touch $@

tools: .tools/bin/minio

.tools/bin/minio:
	@$(or $(CONDA),false) create --quiet --yes --prefix $(CURDIR)/.tools --override-channels \
	    --channel conda-forge minio-server minio-client s5cmd shellcheck docker-compose \
	    || echo "MinIO needs micromamba, mamba or conda, and conda-forge. The S3 tests will skip."

.tools/azurite/.ready: | tools
	@npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) azurite@3.35.0 \
	    && touch $@ || echo "Azurite needs Node.js and npm. The az:// tests will skip."
