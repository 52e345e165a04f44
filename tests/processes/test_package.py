"""The Python package as users install it, far from the checkout. `make test-package` runs this, with PyPI at hand."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from packages import MODULE_ERRORS, USERS_VARIABLES, assert_module_errors, portable_wheel, script_output
from rig import SOURCE, ProcessTest

OLDER_PYTORCH = "torch==2.6.0"


class TestPackage(ProcessTest):
    @pytest.fixture
    def python_version(self):
        return "3.11"

    @pytest.fixture(autouse=True)
    def environment(self, isolation, python_version):
        self.folder = self.scratch / "environment"
        python = script_output("find-python", python_version)
        subprocess.run([python, "-m", "venv", self.folder], check=True, env=USERS_VARIABLES)

    def install(self, *packages):
        command = [self.folder / "bin/pip", "install", "--quiet", "--no-compile", *packages]
        subprocess.run(command, check=True, env=USERS_VARIABLES, cwd=self.scratch)

    def torchrun(self, example, *arguments):
        """With no compiler or other program to be found."""
        script = shutil.copy(SOURCE / "examples" / example, self.scratch)
        flags = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
        variables = USERS_VARIABLES | {"PATH": "", "PACELINE_SECRET": "the-secret-of-the-tests"}
        return self.finish(self.start(self.folder / "bin/torchrun", *flags, script, *arguments, env=variables))[0]

    def assert_example_trains(self):
        assert float(re.findall(r"([\d.]+)%", self.torchrun("paceline_mnist.py", 1))[0]) > 78

    @pytest.mark.parametrize("python_version", ["3.11", "3.12", "3.13"])
    def test_one_wheel_trains_under_each_python(self):
        self.install(portable_wheel(), "torch")
        self.assert_example_trains()

    @pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="RDMA would work on this host")
    def test_the_errors_of_the_modules_arrive_beside_pytorch(self):
        self.install(portable_wheel(), "torch")
        for imports in ("torch, paceline", "paceline, torch"):
            script = f"import {imports}, runpy; runpy.run_path('{MODULE_ERRORS}')"
            assert_module_errors(self.finish(self.start(self.folder / "bin/python", "-c", script))[0])

    def test_the_wheel_runs_both_examples(self):
        self.install(portable_wheel(), "torch", "transformers")
        self.assert_example_trains()
        losses = [
            [float(loss) for loss in re.findall(r"loss (\S+)", self.torchrun("fine_tune.py", *arguments))]
            for arguments in (("/usr/share/common-licenses/GPL-3", f"--samples={samples}") for samples in (16, 16))
        ]
        assert losses[0][-1] < losses[0][0] - 0.05
        assert losses[1] == losses[0][-1:]  # It resumed, and had nothing left to do.

    def test_its_extra_runs_the_trainers_example(self):
        self.install(f"{portable_wheel()}[transformers]", "peft")
        output = self.torchrun("trainer_lora.py", "/usr/share/common-licenses/GPL-3", "--consistency=ssp", "--steps=20")
        first, last = map(float, re.findall(r"'eval_loss': '?([\d.]+)", output))
        assert last < first - 0.05

    def test_the_wheel_serves_an_older_pytorch(self):
        self.install(portable_wheel(), OLDER_PYTORCH, "pytest")
        self.assert_example_trains()
        names = ("like_ddp", "stale", "recovery", "tables")
        tests = [SOURCE / f"tests/python/test_{name}.py" for name in names]
        subprocess.run([self.folder / "bin/pytest", "--quiet", *tests], check=True)
        start = "import paceline.torch, torch.distributed as d\n"
        start += "d.init_process_group('paceline', store=d.HashStore(), rank=0, world_size=1)"
        refusal = subprocess.run([self.folder / "bin/python", "-c", start], capture_output=True, text=True).stderr
        assert "needs PyTorch 2.7 or later" in refusal

    def test_pip_builds_it_from_git(self):
        self.install(f"git+file://{SOURCE}", "torch")
        self.assert_example_trains()
