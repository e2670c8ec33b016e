# Each target makes the environment that it needs.
PYTHON ?= python3
PYTEST = -m pytest -q -n 3 --dist worksteal

# The tests that depend on a library's version, which other environments run again.
ON_DATASETS_AND_TOKENIZERS = tests/loading/test_load_dataset.py tests/loading/test_datasets_order.py \
	tests/token_builds/test_tokens.py
# pyarrow, polars, numpy, msgspec, isal and idna
ON_THE_REST = tests/read tests/steps/test_recipe_files.py tests/steps/test_lists.py \
	tests/exports/test_near_dedupe.py tests/exports/test_selection_dedupe.py
# cloudpickle, numba and ijson
ON_THE_REST += tests/steps/test_own_steps.py tests/steps/test_decontaminate.py
# requests, urllib3, filelock and the clouds' clients
ON_THE_REST += tests/mirrors/test_download.py tests/storage/test_buckets.py

# These run on the plain reader too.
OF_THE_READER = tests/read/test_reader.py tests/read/test_odd_lines.py tests/steps/test_filter.py
# For `make test-fast`: the quickest files of each folder.
QUICK = $(addprefix tests/,api corpus formats kernels options stored test_sets \
	blends/test_blend.py classifiers/test_models.py cli/test_cures.py \
	dest/test_corrections.py exports/test_export.py exports/test_selection_dedupe.py \
	loading/test_token_dataset.py mirrors/test_index.py read/test_text_column.py \
	statistics/test_stats_and_plan.py steps/test_filter.py steps/test_lists.py steps/test_mask.py \
	steps/test_recipe_files.py token_builds/test_copies.py)
# An editable install compiles these files, so every environment depends on them.
COMPILED = rp2_utils/read/_scan.c rp2_utils/kernels/_score.c
FUZZ_SECONDS ?= 1200

.PHONY: demo test test-fast test-slow test-versions test-services fuzz lint bench

demo: .venv-demo/ready
	.venv-demo/bin/rp2 export demo-export --source demo --dedupe
	@.venv-demo/bin/python -c "import polars as pl; \
	print(pl.read_parquet('demo-export/data/*/*/*.parquet').select('doc_id', 'raw_content'))"
	.venv-demo/bin/rp2 build demo-build --source demo-export --tokenizer bytes --tokens 8k \
		--mix en=2,es=1,it=1 --validation 10%
	@.venv-demo/bin/python -c "import rp2_utils; \
	print(rp2_utils.TokenDataset('demo-build', seq_len=16)[0])"

test: lint .hub_cache/ready
	.venv/bin/python $(PYTEST) -m "not slow"
	RP2_PLAIN_READER=1 .venv/bin/python $(PYTEST) $(OF_THE_READER)

test-fast: lint .hub_cache/ready
	.venv/bin/python $(PYTEST) -m "not slow" $(QUICK)

test-slow: .venv/ready .hub_cache/ready
	.venv/bin/python $(PYTEST) -m slow

# Two versions of numba that share a cache discard each other's compiled code.
test-versions: .venv-datasets3/ready .venv-lowest/ready .hub_cache/ready
	.venv-datasets3/bin/python $(PYTEST) $(ON_DATASETS_AND_TOKENIZERS)
	NUMBA_CACHE_DIR="$(CURDIR)/.venv-lowest/numba" .venv-lowest/bin/python $(PYTEST) \
		-m "not any_version" $(ON_DATASETS_AND_TOKENIZERS) $(ON_THE_REST)

# Against a real S3 server and a real Slurm. Needs micromamba, root and the packages in .ci/run.
test-services: .venv/ready .services/bin/weed
	PATH="$(CURDIR)/.services/bin:$$PATH" .venv/bin/python -m pytest -q tests/services

.services/bin/weed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.services" \
		--override-channels --channel conda-forge seaweedfs

# Under AddressSanitizer: compares the two readers and the two scorers, and parses models. Needs clang.
fuzz: fuzz-read fuzz-classifiers
fuzz-read: SOURCE = rp2_utils/read/_scan.c
fuzz-classifiers: SOURCE = rp2_utils/kernels/_score.c
fuzz-%: .venv-fuzz/ready
	clang -O1 -g -shared -fPIC -fsanitize=address,fuzzer-no-link -o .venv-fuzz/$*.so $(SOURCE) \
		-I"$$(.venv-fuzz/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
	LD_PRELOAD="$$(.venv-fuzz/bin/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
	.venv-fuzz/bin/python -m tests.$*.fuzz .venv-fuzz/$*.so .venv-fuzz/inputs-$* \
		-max_total_time=$(FUZZ_SECONDS) -max_len=2000 -artifact_prefix=.venv-fuzz/

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/mypy --platform darwin --python-version 3.11 --cache-dir .mypy_cache/darwin
	.venv/bin/lint-imports

# Needs micromamba.
.PHONY: lint-workflow
lint-workflow: .actionlint/bin/actionlint
	$< .github/workflows/*.yml

.actionlint/bin/actionlint:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.actionlint" \
		--override-channels --channel conda-forge actionlint

# For example: make bench BENCH="--mirror FOLDER export load"
bench: .venv-bench/ready .venv-tokenizers1/ready .hub_cache/ready
	.venv-bench/bin/python -m benchmarks --tokenizers-1 .venv-tokenizers1/bin/python $(BENCH)

.venv/ready: INSTALL = -e '.[dev]'
.venv-demo/ready: INSTALL = -e .
.venv-fuzz/ready: INSTALL = -e . atheris
# datatrove needs tokenizers 0.2x, so builds on version 1 have an environment of their own.
.venv-bench/ready: INSTALL = -e '.[bench]' 'tokenizers<1'
.venv-tokenizers1/ready: INSTALL = -e . 'tokenizers>=1'
# transformers keeps tokenizers at 0.2x in .venv, so version 1 is tested here.
.venv-datasets3/ready: INSTALL = -e '.[test]' 'datasets==3.6.0' 'tokenizers>=1'
# Every lower bound in setup.cfg, as a pin.
.venv-lowest/ready: INSTALL = -e '.[test]' 'moto[server]' gcp-storage-emulator \
	$(shell sed -n 's/^.* \([a-z][a-z0-9_-]*\)>=\([0-9.]*\)$$/\1==\2/p' setup.cfg)

.hub_cache/ready: tools/fetch_models.py | .venv/ready
	.venv/bin/python -m tools.fetch_models
	touch $@

%/ready: setup.cfg $(COMPILED)
	$(PYTHON) -m venv $(if $(filter setup.cfg,$?),--clear) $*
	$*/bin/pip install --quiet $(INSTALL)
	touch $@

# Checks what the package assumes of the public host, with at most 12 requests for one small shard.
# For another: make check-host SOURCE=URL SHARD=2023-14/0000/de_head
.PHONY: check-host
.venv-check/ready: INSTALL = -e '.[text]'
check-host: .venv-check/ready
	@.venv-check/bin/python -m tools.check_host \
		$(if $(SOURCE),--source '$(SOURCE)') $(if $(SHARD),--shard '$(SHARD)')
