"""What the tests of the wheels and the Debian package share."""

import os
import re
import subprocess

from rig import SOURCE

USERS_VARIABLES = os.environ.copy()  # With the settings and caches of pip, conda and Hugging Face.
MODULE_ERRORS = SOURCE / "tests/processes/module_errors.py"


def built(pattern):
    (file,) = (SOURCE / "build").glob(pattern)
    return file


def portable_wheel():
    return built("portable-wheel/*.whl")


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=USERS_VARIABLES).stdout.strip()


def script_output(name, *arguments):
    return output_of(SOURCE / "scripts" / name, *arguments)


def binaries(folder):
    """Its programs, shared libraries and archives."""
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [file for file in files if file.read_bytes().startswith((b"\x7fELF", b"!<arch>"))]


def assert_module_errors(output):
    """The verbs module was loaded and found no card, and the CUDA module threw."""
    assert re.search(r"^verbs: InputError: .*this host has no RDMA device", output, re.MULTILINE), output
    assert re.search(r"^cuda: InputError: .*(has no NVIDIA driver|there is no GPU 999)", output, re.MULTILINE), output
