# `make run` and `make test` set up an environment of their own, and need only Python and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_FLAGS ?= -n 2 --dist worksteal
ASCEND_VENV := .venv-ascend
LOWEST_VENV := .venv-lowest
OLDER_TORCH := test-torch2.7 test-torch2.10

# Many tests start a process, and each would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# An Ascend host keeps its own torch and triton-ascend: stock Triton would overwrite the latter.
ON_ASCEND := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch_npu') and 'yes' or '')")
PRINT_SITE := import site; print(site.getsitepackages()[0])

.PHONY: run test test-slow test-programs test-histories lint test-ascend test-lowest $(OLDER_TORCH) bench bench-advise check-device

run: export AUTOSELECT_CACHE_DIR ?= $(CURDIR)/cache/store
run: $(VENV)/.installed
	$(BIN)/autoselect warm
	$(BIN)/autoselect report -o report.html
	@echo "The same, with charts: report.html"

test: $(VENV)/.test-tools
	$(BIN)/python -m pytest $(PYTEST_FLAGS) -m "not slow"

test-slow: $(VENV)/.test-tools
	$(BIN)/python -m pytest $(PYTEST_FLAGS) -m slow

# The long run of the comparison with eager torch. PROGRAMS is a range of seeds.
test-programs: export PROGRAMS ?= 0:2000
test-programs: $(VENV)/.test-tools
	$(BIN)/python -m pytest $(PYTEST_FLAGS) tests/differential

# The long run of a decorated module beside its undecorated twin. HISTORIES is a range of seeds.
test-histories: export HISTORIES ?= 0:2000
test-histories: $(VENV)/.test-tools
	$(BIN)/python -m pytest $(PYTEST_FLAGS) tests/model/test_histories.py

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(VENV)/.installed
	$(BIN)/pip install -q -c $(VENV)/constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks.speed $(BENCH_FLAGS)

# For a machine with an NPU or a GPU. It writes device-check.txt.
check-device: $(VENV)/.installed
	$(BIN)/pip install -q -c $(VENV)/constraints.txt -e '.[test]'
	$(BIN)/python -m benchmarks.check_device $(CHECK_FLAGS)

# vllm-ascend is only read.
bench-advise: $(ASCEND_VENV)/.installed
	$(ASCEND_VENV)/bin/pip install -q --no-deps --no-compile --upgrade \
	    --target $(ASCEND_VENV)/library vllm-ascend==0.23.0
	$(ASCEND_VENV)/bin/python -m benchmarks.advise $(ASCEND_VENV)/library vllm_ascend/ops/triton

# Huawei's real compiler, with no device. It needs Python 3.11 or older.
test-ascend: $(ASCEND_VENV)/.installed
	$(ASCEND_VENV)/bin/python -c "from autoselect.backends.targets import a3; a3.require()"
	TORCH_NPU_WHEEL=$$(ls $(ASCEND_VENV)/torch_npu-2.7.1*.whl) \
	    $(ASCEND_VENV)/bin/python -m pytest $(PYTEST_FLAGS) tests/ascend tests/test_interpreter.py \
	    tests/backends/test_triton_typing.py tests/selection/test_subjects.py

# A few tests for each dependency, on the lowest version that pyproject.toml allows.
# A newer version, which is borrowed, may name a pytest plugin that the lowest lacks.
test-lowest: $(LOWEST_VENV)/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LOWEST_VENV)/bin/python -m pytest -p xdist $(PYTEST_FLAGS) \
	    tests/test_settings.py tests/test_internals.py tests/store/test_ownership.py \
	    tests/cli/test_workloads.py tests/cli/test_report.py tests/cli/test_warm.py \
	    tests/selection/test_race.py tests/selection/test_subjects.py \
	    tests/backends/test_cuda_driver.py tests/backends/test_triton_typing.py

# The whole suite on the versions that A3 users have. It needs micromamba.
# This build of Inductor looks for its libraries under CONDA_PREFIX, and forgets to link SLEEF.
$(OLDER_TORCH): test-torch%: .venv-torch%/.installed
	CONDA_PREFIX=$(CURDIR)/$(<D) LD_PRELOAD=$(CURDIR)/$(<D)/lib/libsleef.so \
	    $(<D)/bin/python -m pytest $(PYTEST_FLAGS)

$(VENV)/.installed: pyproject.toml constraints.txt
ifeq ($(ON_ASCEND),yes)
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')" \
	    > "$$($(BIN)/python -c '$(PRINT_SITE)')/host.pth"
	$(BIN)/pip freeze | grep -iE '^(torch|triton|numpy)[a-z_-]*==' > $(VENV)/constraints.txt || true
	$(BIN)/pip install -q -c $(VENV)/constraints.txt -e .
else
	$(PYTHON) -m venv $(VENV)
	cp constraints.txt $(VENV)/constraints.txt
	$(BIN)/pip install -q -c $(VENV)/constraints.txt -e '.[triton]'
endif
	touch $@

# Liger-Kernel asks for stock Triton, so it is installed without its dependencies.
$(VENV)/.test-tools: $(VENV)/.installed
	$(BIN)/pip install -q -c $(VENV)/constraints.txt -e '.[test,lint]' transformers
	$(BIN)/pip install -q --no-deps liger-kernel==0.8.7
	touch $@

# torch_npu is only read: installed without CANN, it breaks `import torch`.
$(ASCEND_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(ASCEND_VENV)
	$(ASCEND_VENV)/bin/pip install -q -c constraints.txt -e '.[a3-compiler,test]'
	$(ASCEND_VENV)/bin/pip download -q --no-deps -d $(ASCEND_VENV) torch_npu==2.7.1
	touch $@

# All else is borrowed from the main environment. So is torch, whose lowest is test-torch2.7's.
$(LOWEST_VENV)/.installed: $(VENV)/.test-tools
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -c '$(PRINT_SITE)' > "$$($(@D)/bin/python -c '$(PRINT_SITE)')/borrowed.pth"
	sed -nE '/^dependencies/,/^triton/s/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml \
	    | grep -v '^torch=' > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install -q --no-warn-conflicts -r $(@D)/lowest.txt
	touch $@

.venv-torch%/.installed: pyproject.toml
	micromamba create -y -q -p ./$(@D) -c conda-forge python=3.11 'pytorch-cpu=$*' 'numpy<2.4' pip
	$(@D)/bin/python -m pip install -q -e '.[a3-compiler,test]'
	touch $@
