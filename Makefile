# Each target makes the environment that it needs. Pass options in ARGS:
#   make test ARGS="-k sqlite"
PYTHON ?= python3
ARGS ?=
# Most tests wait on other processes, so more of them run at once than there are cores.
TEST_PROCESSES ?= 4

.PHONY: test bytecode lint demo bench chaos soak stored-databases

test: lint bytecode
	.venv/bin/pytest -n $(TEST_PROCESSES) --dist worksteal $(ARGS)

# With PYTHONDONTWRITEBYTECODE set, each of the tests' many processes would compile the source anew.
bytecode: .venv/.test
	.venv/bin/python -m compileall -q src tests

lint: .venv/.test
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

demo: .venv/.demo
	.venv/bin/headrace demo $(ARGS)
	@printf '\nAn agent that never stops, under a cap of 20,000 microdollars:\n'
	@directory=$$(mktemp -d) && trap 'rm -r "$$directory"' EXIT && \
		HEADRACE_URL="sqlite:///$$directory/demo.db" \
		.venv/bin/python -m headrace.llm.fake_provider .venv/bin/python examples/runaway_agent.py

bench: .venv-bench/.bench bench/systems/graphile/node_modules
	.venv-bench/bin/python -m bench $(ARGS)

chaos soak: bytecode
	PYTHONPATH=tests .venv/bin/python -m chaos.$(subst chaos,campaign,$@) $(ARGS)

stored-databases: .venv/.test
	PYTHONPATH=tests .venv/bin/python -m upgrade.stored

bench/systems/graphile/node_modules: bench/systems/graphile/package.json
	npm install --silent --no-package-lock --prefix $(@D)
	@touch $@

.venv/bin/pip .venv-bench/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and \
		"Headrace needs Python 3.14 or newer. Name one with: make PYTHON=python3.14")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.demo: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[llm]' --group demo
	@touch $@

.venv/.test: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[postgres,web]' --group test
	@touch $@ .venv/.demo

.venv-bench/.bench: pyproject.toml | .venv-bench/bin/pip
	.venv-bench/bin/pip install --quiet --editable '.[postgres,web]' --group bench
	@touch $@
