"""The portable wheel keeps the promises of its name. `make test-package` runs this, with conda-forge at hand."""

import json
import re
import zipfile
from pathlib import Path

import pytest
from packages import MODULE_ERRORS, assert_module_errors, binaries, output_of, portable_wheel, script_output
from rig import SOURCE, ProcessTest

NEWEST_VERSIONS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
FIT_A_LINE = """
import logging, sys, numpy as np, paceline
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
with paceline.Worker(transport=sys.argv[1]) as worker:
    table = worker.dense("line", {"slope": np.zeros(1, np.float32)}, paceline.Sgd(0.25))
    for _ in range(50):
        table.gradients["slope"][:] = table.weights["slope"] - 3
        table.push_pull()
    print(f"slope {table.weights['slope'][0]:.3f}")
print(open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def tools():
    return Path(script_output("python-with", "audit-tools", "auditwheel", "abi3audit")).parent


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(portable_wheel()) as wheel:
        wheel.extractall(folder)
    return folder


def needed_versions(file):
    """Each library that it names, with the symbol versions that it asks of it."""
    references = output_of("objdump", "-p", file).partition("Version References:")[2]
    parts = re.findall(r"required from (\S+):\n((?: +0x.*\n?)+)", references)
    return {library: [line.split()[-1] for line in lines.splitlines()] for library, lines in parts}


def test_auditwheel_agrees_with_the_tag(tools):
    platforms = portable_wheel().stem.split("-")[-1].split(".")
    assert "manylinux_2_28_x86_64" in platforms
    verdict = json.loads(output_of(tools / "auditwheel", "show", "--json", portable_wheel()))
    assert verdict["overall_tag"] in platforms, verdict


def test_it_uses_only_the_stable_abi_of_python_3_11(tools):
    assert "-cp311-abi3-" in portable_wheel().name
    report = json.loads(output_of(tools / "abi3audit", "--strict", "--report", portable_wheel()))
    (audit,) = report["specs"].values()
    (core,) = (entry["result"] for entry in audit["wheel"] if entry["name"] == "_core.abi3.so")
    assert core["is_abi3"]
    assert core["is_abi3_baseline_compatible"]


def test_it_needs_no_newer_symbol_than_an_old_cluster_has(unpacked):
    families = set()
    for file in binaries(unpacked):
        for library, versions in needed_versions(file).items():
            if (unpacked / "paceline.libs" / library).exists():
                continue
            for version in versions:
                family, _, number = version.rpartition("_")
                assert tuple(map(int, number.split("."))) <= NEWEST_VERSIONS[family], f"{file.name} needs {version}"
                families.add(family)
    assert families == set(NEWEST_VERSIONS)


def test_it_shares_the_hosts_cpp_runtime_and_verbs_libraries(unpacked):
    """A second copy of the first would lose exceptions, and of the others would not fit the host's drivers."""
    assert not [file for file in binaries(unpacked) if re.match(r"lib(stdc\+\+|gcc_s|ibverbs|rdmacm)", file.name)]
    for name in ("_core.abi3.so", "modules/libpaceline_verbs.so", "modules/libpaceline_cuda.so"):
        imports = output_of("nm", "--dynamic", "--undefined-only", unpacked / "paceline" / name)
        for symbol in ("__cxa_throw", "__gxx_personality_v0", "_Unwind_Resume"):
            assert f" {symbol}@" in imports, name


def test_no_other_openssl_in_the_process_can_replace_its_functions(unpacked):
    symbols = output_of("nm", "--dynamic", unpacked / "paceline/_core.abi3.so")
    assert "PyInit__core" in symbols
    assert not re.findall(r" (?:SSL|EVP|OPENSSL)_\w+", symbols)


def test_the_cuda_module_serves_turing_and_drivers_for_cuda_12(unpacked):
    module = unpacked / "paceline/modules/libpaceline_cuda.so"
    assert not re.search(r"NEEDED +libcu", output_of("objdump", "-p", module))
    dump = Path(script_output("conda-with", "cuobjdump", "cuda-version=12.8", "cuda-cuobjdump")) / "bin/cuobjdump"
    assert set(re.findall(r"sm_(\d+)\.cubin", output_of(dump, "--list-elf", module))) == {"75", "80", "90"}
    assert re.findall(r"sm_(\d+)\.ptx", output_of(dump, "--list-ptx", module)) == ["90"]
    assert set(re.findall(r"^\.version (\S+)", output_of(dump, "--dump-ptx", module), re.MULTILINE)) == {
        "8.7"
    }  # 12.8's.


def test_it_trains_over_soft_roce():
    python = script_output("python-with", "audit-tools", "numpy", "nanobind-backend")
    output_of(python, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", portable_wheel())
    output = output_of(SOURCE / "scripts/rdma-guest", python, "-c", FIT_A_LINE, "rdma")
    assert "slope 3.000" in output
    assert "reaches shard 0 over rdma" in output


class TestOnOldLibraries(ProcessTest):
    """conda-forge's Python runs on glibc 2.28 itself, and on the C++ runtime of GCC 7."""

    @pytest.fixture(autouse=True)
    def old_system(self, isolation):
        self.python = Path(script_output("conda-with", "python-3.12", "python=3.12")) / "bin/python"
        site = self.scratch / "site"
        platform = ("--platform", "manylinux_2_28_x86_64", "--only-binary", ":all:")
        output_of(self.python, "-m", "pip", "install", "--quiet", *platform, "--target", site, portable_wheel())
        self.setenv("PYTHONPATH", str(site))

    def run_python(self, *arguments, libraries=()):
        glibc = SOURCE / "build/manylinux/x86_64-conda-linux-gnu/sysroot/lib64"
        runtime = SOURCE / "build/manylinux-runtime/lib"
        loader = (glibc / "ld-2.28.so", "--inhibit-cache", "--library-path", ":".join(map(str, (glibc, *libraries))))
        # They are preloaded, since Python's run path has newer ones.
        self.setenv("LD_PRELOAD", f"{runtime}/libgcc_s.so.1 {runtime}/libstdc++.so.6")
        return self.finish(self.start(*loader, self.python, *arguments))[0]

    def test_it_trains(self):
        no_ciphers = self.scratch / "openssl.cnf"  # Its own OpenSSL must read no settings.
        no_ciphers.write_text("openssl_conf = a\n[a]\nproviders = b\n[b]\nnull = c\n[c]\nactivate = 1\n")
        self.setenv("OPENSSL_CONF", str(no_ciphers))
        output = self.run_python("-c", FIT_A_LINE, "tcp")
        assert "slope 3.000" in output
        assert set(re.findall(r"/(lib(?:c|stdc\+\+)[-.]\S+)", output)) == {"libc-2.28.so", "libstdc++.so.6.0.24"}

    @pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="RDMA would work on this host")
    def test_the_modules_load_and_throw_with_rdma_core_28(self):
        rdma = Path(script_output("conda-with", "old-rdma", "rdma-core=28.9", "libnl")) / "lib"
        assert_module_errors(self.run_python(MODULE_ERRORS, libraries=[rdma]))

    def test_without_rdma_core_it_names_the_packages(self):
        """The module itself throws this."""
        output = self.run_python(MODULE_ERRORS)
        assert re.search(r"verbs: InputError: .*RDMA needs the packages libibverbs1 and librdmacm1", output)
