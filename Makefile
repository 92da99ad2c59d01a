PYTHON ?= python3
PYTEST = -m pytest -n 2 --dist worksteal
# The demo and the main tests have small environments of their own, unless SHARED names one that has it all.
DEMO = .venv-$(or $(SHARED),demo)
TEST = .venv-$(or $(SHARED),test)
# What these test depends on the versions of NumPy, onnx, ONNX Runtime, CUDA's bindings or another dependency.
VERSIONED = $(addprefix tests/,api cli compat compiler gpu graph host store verify)
# These meet the operating system most.
ON_WINDOWS = $(addprefix tests/,host/test_files_in_use.py host/test_windows_processes.py cli/test_paths_and_encodings.py cli/test_exec.py)
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test test-hybrid test-lowest test-windows test-windows-short lint test-slow test-models test-libraries test-ray

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/demo.py

test: $(TEST)/ready
	$(TEST)/bin/python $(PYTEST) $(ARGS)

# The main tests that depend on --device, on real CUDA with emulated engines. With no GPU it rehearses that.
test-hybrid: $(TEST)/ready
	$(TEST)/bin/python $(PYTEST) --device hybrid -m "device and not (models or conformance or ray or large or install or libraries or wine)" $(ARGS)

# The CUDA 12 install, with each dependency at its floor. It holds a copy of trt_ep, so it is made again each time.
test-lowest: .venv-lowest/floors.txt
	.venv-lowest/bin/pip install --quiet --constraint $< "./cu12[test]"
	.venv-lowest/bin/pip check
	.venv-lowest/bin/python $(PYTEST) $(or $(ARGS),$(VERSIONED))

# The main tests on Windows Python, under Wine. Then each system opens what the other has built.
test-windows: .venv-windows/ready
	.ci/wine-python $(PYTEST) $(ARGS)
	$(TEST)/bin/python -m pytest -m wine tests/store/test_other_system.py

test-windows-short: ARGS = $(ON_WINDOWS)
test-windows-short: test-windows

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/mypy --platform win32 --cache-dir .mypy_cache/windows
	.venv-dev/bin/lint-imports

test-slow: .venv-dev/ready
	.venv-dev/bin/python $(PYTEST) -m "conformance or large or install"

test-models: .venv-dev/ready
	.venv-dev/bin/python $(PYTEST) -m models

test-libraries: .venv-libraries/ready
	.venv-libraries/bin/python $(PYTEST) -m libraries tests/libraries $(ARGS)

# Ray probes outside addresses as it starts, so it gets a network with nothing but loopback.
test-ray: .venv-dev/ready
	RAY_USAGE_STATS_ENABLED=0 unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) \
		sh -c 'ip link set lo up && .venv-dev/bin/python -m pytest -m ray'

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".$(if $(filter demo,$*),,[$*])"
	touch $@

# The libraries bring onnxruntime, and trt_ep then puts onnxruntime-gpu over it, as docs/install.md has users do.
.venv-libraries/ready: pyproject.toml tests/libraries/requirements.txt
	$(PYTHON) -m venv --clear .venv-libraries
	.venv-libraries/bin/pip install --quiet --no-compile --requirement tests/libraries/requirements.txt
	.venv-libraries/bin/pip install --quiet --no-compile --editable ".[test]"
	touch $@

.venv-windows/ready: .ci/wine-python $(TEST)/ready
	PYTHON=$(TEST)/bin/python .ci/wine-python --install
	touch $@

.venv-lowest/floors.txt: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	sed -nE 's/tensorrt-rtx/&-cu12/; /^dependencies/,/^]/ s/^ *"(.*)>=(.*)",/\1==\2/p' $< > $@
