PRESET ?= release
BIN := build/$(PRESET)/bin

.PHONY: run build test test-rdma lint format configure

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

configure:
	scripts/install-packages build
	cmake --preset $(PRESET) $(CMAKE_FLAGS)
