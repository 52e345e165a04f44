PRESET ?= release
BIN := build/$(PRESET)/bin

.PHONY: run build test test-rdma lint format compare study-scaling configure

run: configure
	cmake --build --preset $(PRESET) --target paceline
	$(BIN)/paceline train conf/fashion-mlp.toml

build: configure
	cmake --build --preset $(PRESET) --target paceline paceline-bench

test: configure
	cmake --build --preset $(PRESET)
	ctest --preset $(PRESET) --parallel 2

test-rdma: configure
	scripts/install-packages guest
	cmake --build --preset $(PRESET)
	scripts/rdma-guest env -C tests/processes PACELINE_BUILD="$(CURDIR)/build/$(PRESET)" PACELINE_TRANSPORTS=rdma \
		python3 -B -m unittest -v test_rdma test_staleness

lint format: configure
	scripts/install-packages lint
	scripts/lint $@ build/$(PRESET)

compare: build
	scripts/install-packages peers
	$$(scripts/python-with peers torch numpy) bench/compare.py build/$(PRESET)

study-scaling: build
	scripts/install-packages studies
	python3 -B bench/study_scaling.py build/$(PRESET) docs/studies/scaling.csv
	$$(scripts/python-with plots matplotlib) bench/plot.py docs/studies/scaling.csv

configure:
	scripts/install-packages build
	cmake --preset $(PRESET) $(CMAKE_FLAGS)
