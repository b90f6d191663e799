# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench chaos clean

demo: $(VENV)/.installed
	$(BIN)/orbitlite --experiment=digits --mode=train_and_eval --model_dir=runs/digits

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.orbit
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.installed
	$(BIN)/python -m benchmarks.chaos $(ARGS)

clean:
	rm -rf $(VENV) runs

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[examples,dev]"
	touch $@

# Orbit ships only inside the Model Garden's wheel, whose other dependencies it does not need.
$(VENV)/.orbit: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps tf-models-official==2.20.0
	touch $@
