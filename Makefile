PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-unit test-kopf-oldest test-package test-rotation test-chart test-upgrade test-corruption test-cluster simulate model alerts chaos fuzz bench envelope pins clean

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vnodeslice needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	@touch $@

demo: install
	$(BIN)/vnodeslice demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# These tests need no binary.
test-unit: install
	$(BIN)/pytest tests/unit --numprocesses 2 --dist loadfile

# Runs the adapter's tests on the oldest kopf that it supports, which goes into a folder of its own.
# KOPF names another version.
KOPF ?= 1.37.0
test-kopf-oldest: install
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target .venv/kopf-$(KOPF) kopf==$(KOPF)
	PYTHONPATH=$(CURDIR)/.venv/kopf-$(KOPF) $(BIN)/pytest tests/unit/kopf tests/integration/kopf

# Installs a wheel and a git URL outside the checkout, and runs the demo from each.
test-package: install
	$(BIN)/pytest tests/integration/tools/pip_install.py

# Replaces etcd's CA under load, rolling three members and two replicas for each step.
test-rotation: install
	$(BIN)/pytest tests/integration/tools/etcd_rotation.py

# Installs, upgrades and uninstalls with Helm, and lets the CronJob renew the certificates.
test-chart: install
	$(BIN)/pytest tests/integration/tools/helm_install.py

# Upgrades an installation that each release has made, with `install` and with kustomize.
test-upgrade: install
	$(BIN)/pytest tests/compatibility/installation_upgrade.py

# Damages an etcd member's database, and expects the CORRUPT alarm. VNODESLICE_BINARIES must have etcd 3.5.
test-corruption: install
	$(BIN)/pytest tests/integration/operations/etcd_corruption.py

# Builds the image, and runs what an operator does on a real kubelet. Needs root on Debian.
# Options go in CLUSTER, such as CLUSTER="--keep -k lost_node".
test-cluster: install
	$(BIN)/python -m tests.cluster $(CLUSTER)

simulate: install
	$(BIN)/python -m tests.simulation 0 100000

# Needs spin and a C compiler.
model:
	sh tests/simulation/check-model.sh

# Needs promtool.
alerts: install
	sh tests/integration/operations/check-alerts.sh $(BIN)/python

# An hour of faults on real processes. VNODESLICE_BINARIES must name a folder with etcd 3.5.13 or later.
# Options go in CHAOS, such as CHAOS="--minutes 10 --seed 7".
chaos: install
	$(BIN)/python -m tests.chaos $(CHAOS)

bench: install
	$(BIN)/python benchmarks/busy_takeover.py
	$(BIN)/python -m benchmarks.client_cpu
	$(BIN)/python benchmarks/client_events.py
	$(BIN)/python benchmarks/client_ring.py
	$(BIN)/python benchmarks/etcd_transport.py
	$(BIN)/python benchmarks/etcd_transport.py --failover
	$(BIN)/python benchmarks/flow_control.py
	$(BIN)/python benchmarks/load_balancing.py
	$(BIN)/python benchmarks/rolling_update.py
	$(BIN)/python benchmarks/server.py
	$(BIN)/python benchmarks/transport.py
	$(BIN)/python benchmarks/watched_reads.py
	$(BIN)/python -m benchmarks.lost_node
	$(BIN)/python -m benchmarks.memory_costs
	$(BIN)/python -m benchmarks.planner
	$(BIN)/python -m benchmarks.tenants
	$(BIN)/python benchmarks/kopf_adapter.py
	$(BIN)/python benchmarks/takeover.py

# The long load runs, each even if one before it missed an objective. It leaves load-results/report.html.
envelope: install
	@missed=0; for scenario in through-apiserver direct overload recovery growth envelope; do \
		$(BIN)/vnodeslice load $$scenario || missed=1; \
	done; $(BIN)/vnodeslice load report && exit $$missed

# Two minutes for each parser. atheris is not built for every platform, so only this installs it.
# Options go in FUZZ, such as FUZZ="--seconds 600 --only yaml_body".
fuzz: install
	$(BIN)/pip install --quiet --disable-pip-version-check atheris==3.0.0
	$(BIN)/python -m tests.fuzz $(FUZZ)

# Needs uv. Run it after changing a dependency in pyproject.toml.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra tools --extra kopf --group dev --output-file requirements.txt pyproject.toml

clean:
	rm -rf .venv dist .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache
