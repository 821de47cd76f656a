# The suite on the oldest releases that lazygraph supports, where DGL holds its users. These need
# Python 3.10 or 3.11, and PyPI's torch 2.2 takes about 5 GB, so CI does not run this.
OLDEST_VENV ?= build/oldest
# DGL 2.1.0 has libraries for torch up to 2.2.1, and imports a part of torchdata that later releases lack.
# Later releases of vesin need torch.uint64 to import.
OLDEST_PINS := torch==2.2.1 numpy==1.26.4 dgl==2.1.0 torchdata==0.7.1 vesin==0.4.2 typer==0.19.0
OLDEST_PINS += beautifulsoup4==4.13.1 gemmi==0.7.3 pandas==2.0.3 pyarrow==14.0.2

# Torch 2.2 brings a Triton whose interpreter cannot cast. Without it, the emulated back ends skip.
.PHONY: test-oldest
test-oldest: $(OLDEST_VENV)/requirements-installed
	$(OLDEST_VENV)/bin/pip install --quiet $(OLDEST_PINS) ".[alignn,excel,parquet,peers,plot,test]"
	$(OLDEST_VENV)/bin/pip uninstall --quiet --yes triton
	PATH="$(abspath $(OLDEST_VENV))/bin:$$PATH" $(OLDEST_VENV)/bin/python -m pytest $(PYTEST_OPTIONS)

$(OLDEST_VENV)/requirements-installed: oldest.mk
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install --quiet $(OLDEST_PINS) cmake nanobind ninja setuptools
	touch $@
