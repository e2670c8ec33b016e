# Each target makes the environment that it needs.
PYTHON ?= python3
PYTEST = -m pytest -q -n 2 --dist worksteal

.PHONY: demo test lint bench

demo: .venv-demo/ready
	.venv-demo/bin/rp2 export demo-export --source demo --dedupe
	@.venv-demo/bin/python -c "import polars as pl; \
	print(pl.read_parquet('demo-export/data/*/*/*.parquet').select('doc_id', 'raw_content'))"

test: lint .venv-datasets3/ready .venv-lowest/ready
	.venv/bin/python $(PYTEST)
	.venv-datasets3/bin/python $(PYTEST) tests/hub
	.venv-lowest/bin/python $(PYTEST) tests/hub tests/options tests/filters tests/read \
		tests/steps tests/dedupe tests/train/test_stream.py tests/mirrors/test_download.py \
	 tests/transfer/test_buckets.py \
		-k "not (dataloader or own_clients or 24_processes or pages)"

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# For example: make bench BENCH="--mirror FOLDER export load"
bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(BENCH)

.venv/ready: INSTALL = -e '.[dev]'
.venv-demo/ready: INSTALL = -e .
.venv-bench/ready: INSTALL = -e '.[bench]'
.venv-datasets3/ready: INSTALL = -e '.[test]' 'datasets==3.6.0'
# Every lower bound in setup.cfg, as a pin.
.venv-lowest/ready: INSTALL = -e '.[test]' 'moto[server]' gcp-storage-emulator \
	$(shell sed -n 's/^.* \([a-z][a-z0-9_-]*\)>=\([0-9.]*\)$$/\1==\2/p' setup.cfg)

%/ready: setup.cfg
	$(PYTHON) -m venv --clear $*
	$*/bin/pip install --quiet $(INSTALL)
	touch $@
