"""Each package has the licence of every library whose code is in it. `make test-package` runs this.

The build finds them from the headers that it read. These tests look in the binaries instead.
"""

import re
import zipfile

import pytest
from packages import binaries, built, output_of

# A library's file or C++ namespace: part of the name of its licence's folder, and words of that licence.
LICENCES = {
    "boost": ("boost", "Boost Software License"),
    "CLI": ("cli11", "University of Cincinnati"),
    "crypto": ("ssl", "Apache License"),
    "cudart": ("cuda", "NVIDIA"),
    "dnnl": ("dnn", "Apache License"),
    "fmt": ("fmt", "Victor Zverovich"),
    "hwy": ("hwy", "Apache License"),
    "icu": ("icu", "Unicode, Inc"),
    "nanobind": ("nanobind", "Wenzel Jakob"),
    "nlohmann": ("nlohmann", "Niels Lohmann"),
    "ssl": ("ssl", "Apache License"),
    "std": ("libstdc", "GCC RUNTIME LIBRARY EXCEPTION"),
    "toml": ("toml", "Mark Gillard"),
    "xxhash": ("xxhash", "Yann Collet"),
}


def libraries_in(file):
    content = file.read_bytes()
    # Even a stripped file has the mangled names of its exceptions and other types with virtual functions.
    names = re.findall(rb"\0\*?N(\d+)([A-Za-z_]\w+E)(?=\0)", content)
    found = {name[: int(length)].decode() for length, name in names} - {"paceline", "_GLOBAL__N_1"}
    found = {"std" if name in ("__gnu_cxx", "__cxxabiv1") else re.sub(r"_\d+$", "", name) for name in found}
    if b"cudaErrorInsufficientDriver" in content:
        found.add("cudart")
    if b"OPENSSL_ia32cap" in content:
        found.add("crypto")
    if b"\0NSt" in content or b"\0St" in content:
        found.add("std")
    if file.parent.name == "paceline.libs":
        found.add(re.match(r"lib(\w+)", file.name)[1])
    return found


def assert_licences_cover(package, licences, expected):
    found = set().union(*map(libraries_in, binaries(package)))
    assert found >= expected
    assert found <= set(LICENCES), "add the new library to this test"
    for library in sorted(found):
        folder, words = LICENCES[library]
        texts = " ".join(file.read_text(errors="replace") for file in licences.glob(f"*{folder}*/*"))
        assert words.lower() in " ".join(texts.lower().split()), f"the licence of {library} is missing"


@pytest.mark.parametrize(("name", "more"), [("wheel", set()), ("portable-wheel", {"cudart"})])
def test_a_wheel_has_them(tmp_path, name, more):
    with zipfile.ZipFile(built(f"{name}/*.whl")) as wheel:
        wheel.extractall(tmp_path)
    (licences,) = tmp_path.glob("*.dist-info/licenses")
    assert "Apache License" in (licences / "LICENSE").read_text()
    assert_licences_cover(tmp_path, licences, {"boost", "crypto", "fmt", "nanobind", "nlohmann", "std"} | more)


def test_the_debian_package_has_them(tmp_path):
    output_of("dpkg-deb", "--extract", built("package/*.deb"), tmp_path)
    licences = tmp_path / "usr/share/doc/paceline/licences"
    assert_licences_cover(tmp_path, licences, {"boost", "CLI", "fmt", "nlohmann", "std", "toml"})
