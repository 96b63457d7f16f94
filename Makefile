PYTHON ?= python3
BIN := .venv/bin
FOR_TRAINING := .venv/.installed-for-training
INSTALLED := .venv/.installed

# Modules are compiled when they are first used, which is far quicker than compiling all of them at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train compare test lint

train: $(FOR_TRAINING)
	$(BIN)/python train.py --env HopperBulletEnv-v0 --gradient score $(ARGS)

# If it is stopped, running it again finishes the runs that are left.
compare: $(FOR_TRAINING)
	$(BIN)/curvrl sweep --envs HopperBulletEnv-v0 --algos trpo --gradient score --providers cg adacurv-adam shp \
		--seeds 100 101 102 --steps 300000 --out runs/compare $(ARGS)
	$(BIN)/curvrl compare runs/compare --out runs/compare-report
	@echo "To see every curve: $(BIN)/tensorboard --logdir runs/compare"

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(FOR_TRAINING): pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile -r requirements.txt
	touch $@

$(INSTALLED): pyproject.toml requirements.txt tests/requirements.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile -r tests/requirements.txt
	touch $@ $(FOR_TRAINING)

$(BIN)/pip:
	$(PYTHON) -m venv .venv
