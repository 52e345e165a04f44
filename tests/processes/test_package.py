"""The Python package as users install it, far from the checkout. `make test-package` runs this, with PyPI at hand."""

import os
import re
import shutil
import subprocess
import sys

from rig import SOURCE, ProcessTest

OLDER_PYTORCH = "torch==2.6.0"


class Package(ProcessTest):
    def setUp(self):
        self.users = os.environ.copy()  # With pip's and Hugging Face's settings and caches.
        super().setUp()
        self.folder = self.scratch / "environment"
        subprocess.run([sys.executable, "-m", "venv", self.folder], check=True)

    def install(self, *packages):
        command = [self.folder / "bin/pip", "install", "--quiet", "--no-compile", *packages]
        subprocess.run(command, check=True, env=self.users, cwd=self.scratch)

    def torchrun(self, example, *arguments):
        """With no compiler or other program to be found."""
        script = shutil.copy(SOURCE / "examples" / example, self.scratch)
        flags = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
        variables = self.users | {"PATH": "", "PACELINE_SECRET": "the-secret-of-the-tests"}
        return self.finish(self.start(self.folder / "bin/torchrun", *flags, script, *arguments, env=variables))[0]

    def assert_example_trains(self):
        self.assertGreater(float(re.findall(r"([\d.]+)%", self.torchrun("paceline_mnist.py", 1))[0]), 78)

    def test_the_wheel_runs_both_examples(self):
        self.install(*SOURCE.glob("build/wheel/*.whl"), "torch", "transformers")
        self.assert_example_trains()
        losses = [
            [float(loss) for loss in re.findall(r"loss (\S+)", self.torchrun("fine_tune.py", *arguments))]
            for arguments in (("/usr/share/common-licenses/GPL-3", f"--samples={samples}") for samples in (16, 16))
        ]
        self.assertLess(losses[0][-1], losses[0][0] - 0.05)
        self.assertEqual(losses[1], losses[0][-1:])  # It resumed, and had nothing left to do.

    def test_the_wheel_serves_an_older_pytorch(self):
        self.install(*SOURCE.glob("build/wheel/*.whl"), OLDER_PYTORCH, "pytest")
        self.assert_example_trains()
        tests = [SOURCE / f"tests/python/test_{name}.py" for name in ("like_ddp", "stale", "recovery", "tables")]
        subprocess.run([self.folder / "bin/pytest", "--quiet", *tests], check=True)

    def test_pip_builds_it_from_git(self):
        self.install(f"git+file://{SOURCE}", "torch")
        self.assert_example_trains()
