"""What tests/gpu/run needs of these files, which would otherwise show only in `make test-gpu-bundle`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ABSENT = ["accelerate", "lightning", "pandas", "PIL", "pyarrow", "safetensors", "sklearn", "transformers"]


def test_the_wrappers_tests_import_with_only_this_folder_pytorch_and_numpy():
    folder = shutil.copytree(Path(__file__).parent, Path("tests/python"))
    marked = [file.stem for file in folder.glob("test_*.py") if re.search(r"pytest\.mark\.wrapper", file.read_text())]
    script = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import {', '.join(marked)}"
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
