PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# Modules are compiled when they are first used, which is far quicker than compiling all of them at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint

train: $(INSTALLED)
	$(BIN)/python train.py --env HopperBulletEnv-v0 $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -r requirements.txt
	touch $@
