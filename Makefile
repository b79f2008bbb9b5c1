PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
QUICK := not slow and not heavy and not isolated
IN_PARALLEL := -q --numprocesses auto --dist worksteal -m "not firecracker and $(QUICK)"
AS_USER := $(IN_PARALLEL) -p no:cacheprovider
# Where ids and cgroups make a difference.
OF_IDS := tests/machines tests/builder/test_dockerfile.py tests/images/test_stacking.py \
	tests/sandbox/test_file_calls.py tests/sandbox/test_isolation.py tests/sandbox/test_like_docker.py \
	tests/sandbox/test_quotas.py tests/tasks/test_start.py tests/tasks/grading/test_verifiers_tools.py \
	tests/integrations/e2b/test_in_process.py
AT_ONCE := $(MAKE) --output-sync=line --no-print-directory --jobs
# On the emulated host, importing every test module and plug-in would take a minute.
marked = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p pytest_timeout -m "$(1)" \
	$$($(PYTEST) --collect-only -qq -m "$(1)" | grep -o '^tests/[^:]*')
timed = $(1:=.timed)
saved_as = --benchmark-json=.benchmarks/$(1).json --benchmark-columns=median,rounds
IMAGES := image-data image-browser image-e2b image-python
# Tests read only their data.
TASK_SUITES := human-eval==1.0.3 icalfa==0.3.6
C_FILES := $(wildcard csrc/*.h csrc/*/*.[ch] csrc/guest/*/* tests/*/*.c)
NATIVE := $(wildcard csrc/*.h csrc/*/*.[ch] csrc/guest/*/* src/*.py src/*.pyx src/*.px[di]) setup.py

# Compiling Python again under emulation would take minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo demo-emulated dist quick test test-all release-check fuzz soak bench lint format clean
.PHONY: test-namespace test-firecracker test-slow-rest test-slow-firecracker test-as-user
.PHONY: bench-namespace bench-firecracker bench-docs measure-namespace measure-firecracker
.PHONY: extras test-installs test-portability test-sanitized test-isolated test-old-kernel $(IMAGES)
.PHONY: test-harnesses test-e2b

build: .venv/built

demo: build
	@$(BIN)/agentenv setup --if-kvm || echo "Going on without Firecracker."
	@$(BIN)/agentenv demo
	@printf '\nNext: run `. .venv/bin/activate`, and try `agentenv shell --task repair-logic`.\n'

demo-emulated: .venv/dev
	tools/with-firecracker $(BIN)/agentenv demo --backend firecracker --num-envs 4 --episodes 24

dist:
	PYTHON=$(PYTHON) tools/build-dist dist

quick: test-namespace

test: .venv/dev
	@echo "Testing both backends side by side. Each reports when it ends, in some minutes."
	@$(AT_ONCE) 2 $(call timed,test-namespace test-firecracker)

test-namespace: .venv/dev
	$(PYTEST) tests $(IN_PARALLEL)

test-firecracker: .venv/dev
	tools/with-firecracker --split env $(call marked,firecracker and $(QUICK))

test-all: .venv/dev
	$(AT_ONCE) 2 $(call timed,extras test-installs test-portability .venv/e2b-clients)
	@# Three, since the slow tests often wait. The longest come first.
	$(AT_ONCE) 3 $(call timed,test-slow-firecracker test-slow-rest test-sanitized test-isolated \
		test-e2b test-harnesses test-as-user test-old-kernel)

%.timed:
	@mkdir -p .cache
	@bash -c 'TIMEFORMAT="$*: %0R s, CPU %0U s user and %0S s system"; \
		{ time $(MAKE) $* 2>&9; } 9>&2 2>>.cache/stage-times'

# The images come last: an install replaces files that their builds use.
extras: .venv/harnesses .venv/trainers
	$(MAKE) $(IMAGES)

$(IMAGES): .venv/dev
	$(BIN)/agentenv image build $(@:image-%=%) --backend namespace

test-installs:
	PYTHON=$(PYTHON) tools/check-install

test-portability:
	tools/check-portability

test-slow-rest: .venv/trainers
	$(PYTEST) tests -m "slow and not firecracker and not heavy"

test-isolated: .venv/trainers .cache/seaweedfs
	tools/loopback-only $(PYTEST) tests -m "isolated and not heavy" --ignore tests/integrations/e2b

test-e2b: .venv/e2b-clients .venv/trainers
	tools/loopback-only $(PYTEST) tests/integrations/e2b -m "isolated and not heavy"

test-harnesses: .venv/harnesses .cache/agent-toolkit
	[ ! -d $< ] || tools/loopback-only $</bin/python -m pytest tests/integrations/harnesses

test-sanitized: .venv/dev
	tools/sanitize

test-slow-firecracker: .venv/dev
	tools/with-firecracker --split env $(call marked,firecracker and slow and not heavy)

# The emulated host has an older kernel than most, and cgroup v2.
test-old-kernel: .venv/dev
	tools/with-firecracker $(PYTEST) tests/sandbox/test_like_docker.py -m "not firecracker and $(QUICK)"

test-as-user: .venv/dev
	tools/as-ordinary-user $(PYTEST) $(AS_USER) $(OF_IDS)
	tools/as-ordinary-user --single-id $(PYTEST) $(AS_USER) $(OF_IDS)

release-check: .venv/trainers .venv/e2b-clients .cache/seaweedfs
	EVERY_WAY=1 PYTHON=$(PYTHON) tools/check-install
	PYTHONPATH=.venv/e2b-clients/2.20 tools/loopback-only $(PYTEST) tests/integrations/e2b \
		-m "isolated and not heavy and not new_sdk" --ignore tests/integrations/e2b/test_clients.py
	tools/as-ordinary-user $(PYTEST) $(AS_USER)
	tools/as-ordinary-user --single-id $(PYTEST) $(AS_USER) tests/machines tests/builder \
		tests/integrations/e2b tests/images tests/sandbox tests/tasks
	$(BIN)/python -m bench.inputs --releases
	$(PYTEST) tests -m "not firecracker and heavy and not isolated"
	tools/loopback-only $(PYTEST) tests -m "not firecracker and heavy and isolated"
	tools/with-firecracker --split $(PYTEST) tests -m "firecracker and heavy"

fuzz: .venv/dev
	$(BIN)/pip install --quiet atheris
	tools/fuzz

soak: .venv/dev
	$(BIN)/python -m bench.soak namespace 100000
	tools/with-firecracker $(BIN)/python -m bench.soak firecracker 1000
	rm -f .cache/undisturbed.json
	$(BIN)/python -m bench.preemption namespace 1000 --reference .cache/undisturbed.json
	tools/with-firecracker $(BIN)/python -m bench.preemption firecracker 1000 \
		--reference .cache/undisturbed.json
	$(MAKE) image-python
	$(BIN)/python -m bench.loaded_host namespace 1000
	tools/loopback-only $(BIN)/python -m bench.many_images namespace 1000
	$(BIN)/python -m bench.inputs
	tools/loopback-only $(BIN)/python -m bench.coding.many_episodes agentenv 128

bench:
	$(MAKE) measure-namespace
	$(MAKE) measure-firecracker
	$(MAKE) bench-docs

bench-namespace bench-firecracker: bench-%: measure-%
	$(BIN)/python -m bench.report .benchmarks --backend $*

bench-docs: .venv/dev
	$(BIN)/python -m bench.report .benchmarks --write

measure-namespace: image-browser image-e2b image-python .cache/agent-toolkit
	$(BIN)/pip install --quiet 'agentenv-microvm[mini-swe-agent,ray]'
	$(BIN)/python -m bench.inputs
	@mkdir -p .benchmarks && rm -f .benchmarks/namespace.json
	tools/loopback-only $(PYTEST) bench -m "not firecracker" $(call saved_as,namespace)

# As in `marked`, the emulated host imports only what it needs.
measure-firecracker: image-python
	@mkdir -p .benchmarks && rm -f .benchmarks/firecracker.json
	tools/with-firecracker env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p pytest_timeout \
		-p pytest_benchmark.plugin -m firecracker $(call saved_as,firecracker) \
		$$($(PYTEST) bench --collect-only -qq -m firecracker | grep -o '^bench/[^:]*')

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check-guest-order
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: .venv/dev
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf .venv .cache .benchmarks build dist *.egg-info agentenv/_core/*.so agentenv/_core/guest-agent

$(BIN)/pip:
	@$(PYTHON) tools/check_python.py
	$(PYTHON) -m venv .venv

# pip installs the project once. After that, only what has changed is compiled.
.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet Cython cffi 'setuptools>=77'
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	@touch .venv/built $@

.venv/built: $(NATIVE) | .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

.venv/tools: .venv/installed
	$(BIN)/pip install --quiet 'agentenv-microvm[dev]'
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python $(TASK_SUITES)
	@touch $@

.venv/dev: .venv/built .venv/tools
	@touch $@

# By its name, pip finds the project installed, and adds the extras without building it again.
.venv/trainers: .venv/tools
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile 'agentenv-microvm[sb3,trl,openenv,ray]'
	@touch $@

# The oldest Python SDK that the E2B server supports, and the JavaScript one.
.venv/e2b-clients: | .venv/dev
	tools/e2b-clients $@

.cache/agent-toolkit: examples/agent_toolkit.sh
	rm -rf $@ && mkdir -p .cache && $< $@

# The S3 server of tests/s3.py. Where conda-forge has no build of it, its tests are skipped.
.cache/seaweedfs:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs || \
		{ rm -rf $@; [ "$$(uname -m)" != x86_64 ]; }

# Harbor needs a newer Python than agentenv does. With none, the harnesses' tests do not run.
.venv/harnesses: $(NATIVE) pyproject.toml | $(BIN)/pip
	tools/harness-venv $@
