PRESET ?= release
BIN := build/$(PRESET)/bin
UNITTEST := env -C tests/processes PACELINE_BUILD="$(CURDIR)/build/$(PRESET)" python3 -B -m unittest -v
FUZZ_SECONDS ?= 600
# Packages are installed uncompiled, so with this each import of PyTorch would compile it again.
unexport PYTHONDONTWRITEBYTECODE

# Where scripts/install-packages cannot use apt, it makes this environment.
export PATH := $(CURDIR)/build/conda/bin:$(PATH)
export CMAKE_PREFIX_PATH := $(CURDIR)/build/conda:$(CMAKE_PREFIX_PATH)
# Some clusters have a variable of this name for something else.
ifneq ($(origin DATA),command line)
DATA :=
endif
export DATA

.PHONY: run build test test-rdma test-cluster test-large test-torch wheel python test-python test-rdma-slow \
	test-package test-browser test-clang test-distribution package gpu-bundle soak fuzz lint format compare \
	compare-pytorch study-scaling study-recovery study-staleness study-sharding study-ssp study-compression \
	study-telemetry compare-redis configure

run: configure
	@test -n "$$DATA" || scripts/find-data >/dev/null
	cmake --build --preset $(PRESET) --target paceline
	$(BIN)/paceline train conf/fashion-mlp.toml --set data.path="$${DATA:-$$(scripts/find-data)}"

build: configure
	cmake --build --preset $(PRESET) --target paceline paceline-bench

test: configure
	cmake --build --preset $(PRESET)
	ctest --preset $(PRESET) --parallel 2

test-rdma: configure
	scripts/install-packages guest
	cmake --build --preset $(PRESET)
	scripts/rdma-guest env PACELINE_TRANSPORTS=rdma $(UNITTEST) \
		test_rdma test_gpu_rdma test_staleness test_failures.OnEveryTransport test_library.OnEveryTransport \
		test_workloads.OnEveryTransport test_compression.OnEveryTransport

test-cluster: build python
	scripts/install-packages cluster
	$(UNITTEST) test_mpirun test_slurm test_hosts

test-large: configure
	cmake --build --preset $(PRESET)
	$(UNITTEST) test_large test_memory_cap

test-torch: configure
	cmake --build --preset $(PRESET) --target paceline passes
	scripts/install-packages peers
	PATH="$$(dirname "$$(realpath -s "$$(scripts/python-with pytorch torch numpy safetensors)")"):$$PATH" $(UNITTEST) test_torch

wheel:
	scripts/install-packages build
	scripts/install-packages python
	scripts/build-wheel $(CMAKE_FLAGS)

python: wheel
	$$(scripts/python-with pytorch torch numpy pytest pandas pillow pyarrow safetensors scikit-learn) -m pip install --quiet --disable-pip-version-check \
		--force-reinstall --no-deps build/wheel/*.whl

test-python: build python
	build/pytorch/bin/python -m pytest --quiet

test-rdma-slow: build python
	scripts/install-packages guest
	RDMA_GUEST_TIMEOUT=3600 scripts/rdma-guest env PACELINE_TRANSPORTS=rdma $(UNITTEST) \
		test_modes.OnEveryTransport test_pytorch_rdma

test-package: wheel
	$(UNITTEST) test_package

test-browser: build
	scripts/install-packages browser
	$(UNITTEST) test_browser

test-clang:
	scripts/install-packages clang
	$(MAKE) test PRESET=clang

test-distribution:
	scripts/install-packages build
	scripts/install-packages roots
	$(UNITTEST) test_distribution

package:
	scripts/install-packages build
	scripts/install-packages package
	cmake --preset package $(CMAKE_FLAGS)
	cmake --build --preset package
	cpack --config build/package/CPackConfig.cmake -B build/package

gpu-bundle: configure
	cmake --build --preset $(PRESET) --target paceline gpu_tests
	scripts/gpu-bundle build/$(PRESET)

soak: configure
	cmake --build --preset $(PRESET)
	PACELINE_SEEDS="0 10000" build/$(PRESET)/tests/runtime_tests --gtest_filter='Chaos.*'
	$(UNITTEST) test_soak

fuzz:
	scripts/install-packages build
	scripts/install-packages clang
	scripts/fuzz $(FUZZ_SECONDS)

lint format:
	scripts/install-packages build
	scripts/install-packages lint
	cmake --preset file-by-file $(CMAKE_FLAGS)
	scripts/lint $@ build/file-by-file

compare: build
	scripts/install-packages peers
	$$(scripts/python-with pytorch torch numpy) bench/compare.py build/$(PRESET)

compare-pytorch: python
	scripts/install-packages peers
	build/pytorch/bin/python -B bench/compare_pytorch.py

compare-redis: python
	scripts/install-packages redis
	build/pytorch/bin/python -B bench/compare_redis.py

study-scaling: build
	scripts/install-packages studies
	python3 -B bench/study_scaling.py build/$(PRESET) docs/studies/scaling.csv
	$$(scripts/python-with plots matplotlib) bench/plot.py docs/studies/scaling.csv

study-recovery: build
	python3 -B bench/study_recovery.py build/$(PRESET)

study-staleness: build
	scripts/install-packages studies
	python3 -B bench/study_staleness.py build/$(PRESET) docs/studies/staleness.csv
	$$(scripts/python-with plots matplotlib) bench/plot.py docs/studies/staleness.csv

study-sharding: build
	scripts/install-packages studies
	$$(scripts/python-with sharding scikit-learn safetensors) -B bench/compare_clustering.py build/$(PRESET)
	build/sharding/bin/python -B bench/study_sharding.py build/$(PRESET) docs/studies/sharding.csv
	$$(scripts/python-with plots matplotlib) bench/plot.py docs/studies/sharding.csv

study-ssp: build
	scripts/install-packages studies
	$$(scripts/python-with plots matplotlib) -B bench/study_ssp.py build/$(PRESET) docs/studies/ssp.csv
	build/plots/bin/python bench/plot.py docs/studies/ssp.csv

study-compression: build
	scripts/install-packages studies
	python3 -B bench/study_compression.py build/$(PRESET)

study-telemetry: build
	python3 -B bench/study_telemetry.py build/$(PRESET)

configure:
	scripts/install-packages build
	cmake --preset $(PRESET) $(CMAKE_FLAGS)
