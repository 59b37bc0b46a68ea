PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
WHEELHOUSE := .venv/wheelhouse
AXE := .venv/node_modules/axe-core/axe.min.js
PARALLEL := -n auto --maxprocesses 4 --dist loadfile
OIDC := .venv/oidc/node_modules/oidc-provider/package.json

# The tests start many Pythons, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE
export TEST_FRAMEWORKS ?= $(abspath .venv/frameworks)
SYSTEMD := $(BIN)/python -m tests.systemd.machine
export TEST_HADOOP ?= $(abspath .venv/hadoop)
export TEST_OPERATORS ?= $(abspath .venv/operators)

.PHONY: run demo frameworks hadoop operators test test-postgresql test-kubernetes test-yarn test-systemd test-slurm test-pool test-gpu lint pins

# Options go in ARGS: make run ARGS="--port 9000"
run: .venv/.installed
	exec $(BIN)/muster up $(ARGS)

demo: .venv/.installed
	exec $(BIN)/muster demo $(ARGS)

# FULL=1 adds the slow tests: real processes, the CLI, Chromium, real frameworks and clean installs.
test: .venv/.dev-installed $(if $(FULL),$(WHEELHOUSE)/.filled $(AXE) $(OIDC))
	AXE=$(abspath $(AXE)) WHEELHOUSE=$(abspath $(WHEELHOUSE)) $(BIN)/pytest $(PARALLEL) -m "not $(if $(FULL),kubernetes and not yarn and not gpu,slow and not processes)" $(ARGS)

# The tests that use the database in their own process, on the server that TEST_DATABASE_URL names.
test-postgresql: .venv/.dev-installed
	$(BIN)/pytest $(PARALLEL) --ds tests.settings_postgresql -m "postgresql or database and not slow" $(ARGS)

# One at a time, since each has the cluster of TEST_KUBECONFIG to itself.
test-kubernetes: .venv/.dev-installed
	$(BIN)/pytest -m kubernetes $(ARGS)

# One at a time, on a real YARN cluster that they start from the jars of `make hadoop`.
test-yarn: .venv/.dev-installed
	$(BIN)/pytest -m yarn $(ARGS)

# As root on Debian, on throwaway machines with a real systemd. The second is a QEMU guest.
test-systemd: .venv/.dev-installed .venv/systemd/kernel/vmlinuz
	$(SYSTEMD) namespace .venv/systemd tests/systemd --ignore tests/systemd/test_controllers.py $(ARGS)
	$(SYSTEMD) guest .venv/systemd tests/systemd/test_controllers.py $(ARGS)

.venv/systemd/kernel/vmlinuz: tests/systemd/fetch-packages
	$< $(abspath .venv/systemd)
	touch $@

# As root on Debian, on throwaway machines with a real Slurm.
test-slurm: .venv/.dev-installed
	$(BIN)/python -m tests.slurm_pool.machines tests/slurm_pool $(ARGS)

# As root on Debian: the pool's playbook, on four QEMU guests.
test-pool: .venv/.dev-installed .venv/pool/initrd
	TEST_POOL_DISK=$(abspath .venv/pool) unshare --net $(BIN)/pytest -x tests/pool/test_on_guests.py $(ARGS)

.venv/pool/initrd: tests/pool/make-disk constraints.txt | .venv/.dev-installed
	$< $(abspath .venv/pool) bookworm $(BIN)/python

# One at a time, on this machine's one GPU. TEST_GPU_PYTHON names a Python that has PyTorch.
test-gpu: .venv/.dev-installed
	$(BIN)/pytest -m gpu $(ARGS)

hadoop:
	mvn -q -B -f tests/yarn/pom.xml dependency:copy-dependencies -DoutputDirectory=$(TEST_HADOOP) -DincludeScope=runtime

# For the tests with real operators: each one's program in bin/, and its source, which has its CRDs, in src/.
operators:
	mkdir -p $(TEST_OPERATORS)/bin $(TEST_OPERATORS)/src
	cd $(TEST_OPERATORS) && xargs -L 1 sh -ec 'go mod download $$1; \
	    ln -sfn "$$(go list -m -f {{.Dir}} $$1)" src/$$0; \
	    CGO_ENABLED=0 go build -C src/$$0 -buildvcs=false -o "$$PWD/bin/$$0" $$2' \
	    <$(abspath tests/kubernetes/workloads/operators.txt)

# For the tests with real frameworks: an environment for each, 4 GB in all. MXNet needs Python 3.11 at most.
# The import leaves bytecode. Without it, all the tasks of a first job would compile the same files at once.
frameworks: | $(BIN)/python
	$(PIP) install --quiet uv
	xargs -L 1 -P 3 sh -ec 'folder=$(TEST_FRAMEWORKS)/$$0 modules=$$1; shift; \
	    $(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $$folder; \
	    $(BIN)/uv pip install --quiet --python $$folder "$$@"; \
	    $$folder/bin/python -c "import $$modules"' <tests/frameworks/environments.txt

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. The pins hold versions only, so they work with any package index.
pins:
	uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate --extra dev pyproject.toml -o constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/.installed

# Fetched beforehand, so that the tests that install Muster need no network.
$(WHEELHOUSE)/.filled: .venv/.dev-installed
	$(PIP) wheel --quiet --constraint constraints.txt --wheel-dir $(WHEELHOUSE) . hatchling
	rm $(WHEELHOUSE)/muster_gpu-*
	touch $@

# It checks the pages' accessibility in the browser tests. Without npm, that test is skipped.
$(AXE): | $(BIN)/python
	-npm install --silent --no-save --no-audit --ignore-scripts --prefix .venv axe-core@4.14.1

# The provider for the tests of single sign-on. Version 9 needs Node 22.
$(OIDC): | $(BIN)/python
	-npm install --silent --no-save --no-audit --ignore-scripts --prefix .venv/oidc oidc-provider@8.8.1
