"""The last commit, far from this checkout. `make test-distribution` runs this as root, with Debian's archive at hand.

Each system is a Debian root from debootstrap that has only git and make.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from readme import block, first_page, run_library_example
from rig import BUILD, SOURCE, ProcessTest

ENTER = 'mount --rbind /dev "$0/dev" && mount -t proc proc "$0/proc" && mount --rbind /sys "$0/sys" && exec chroot "$@"'
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
ARM64_LIBRARIES = """libfmt-dev libhwy-dev libdnnl-dev zlib1g-dev libtomlplusplus-dev libssl-dev
    libxxhash-dev libzip-dev libpng-dev libjpeg-dev libexif-dev libicu-dev libboost1.81-dev libgtest-dev
    libgmock-dev librapidcheck-dev"""


@pytest.fixture(scope="module")
def debian():
    base = BUILD.parent / "debian"
    if not base.exists():
        draft = base.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        command = ["debootstrap", "--variant=minbase", "--include=git,make", "bookworm", draft]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        draft.rename(base)
    return base


class TestFreshDebian:
    @pytest.fixture(autouse=True)
    def room_for_roots(self, debian, request):
        self.base, self.log = debian, BUILD.parent / f"{request.node.name}.log"
        with tempfile.TemporaryDirectory(dir=BUILD.parent) as self.roots:
            yield

    def new_root(self):
        root = Path(tempfile.mkdtemp(dir=self.roots)) / "root"
        subprocess.run(["cp", "-a", self.base, root], check=True)
        for name in ("/etc/hosts", "/etc/resolv.conf"):
            shutil.copy(name, f"{root}{name}")
        shutil.copy(os.environ.get("SSL_CERT_FILE", CERTIFICATES), root / "srv/trusted.crt")
        subprocess.run(["git", "clone", "--quiet", SOURCE, root / "srv/paceline"], check=True)
        return root

    def run_in(self, root, script, user="root", status=0):
        """The mounts end with the script, since they are in a namespace of its own."""
        shell = ["env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin", "HOME=/srv", "bash", "-ec"]
        command = ["unshare", "--mount", "sh", "-c", ENTER, root, f"--userspec={user}", root, *shell]
        result = subprocess.run(
            [*command, f"cd /srv/paceline\n{script}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        with self.log.open("a") as log:
            log.write(result.stdout)
        assert result.returncode == status, result.stdout[-20_000:]
        return result.stdout

    def add_micromamba(self, root):
        assert shutil.which("micromamba"), "this test needs micromamba"
        shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")
        (root / "srv/.condarc").write_text("ssl_verify: /srv/trusted.crt\n")

    def assert_trained(self, output):
        assert float(re.search(r"done: test accuracy ([\d.]+)%", output)[1]) > 89

    def assert_readme_works(self, output):
        self.assert_trained(output)
        assert "100% tests passed" in output

    def follow_first_page(self, root, user):
        output = self.run_in(root, f"export PIP_CERT=/srv/trusted.crt PET_LOCAL_ADDR=127.0.0.1\n{first_page()}", user)
        losses = dict(re.findall(r"(?m)^(\w+): .+ s, test loss (.+)$", output))
        assert float(losses["ssp"]) < 1.5 * float(losses["ddp"]) < 0.3
        assert "Traceback" not in output

    def test_the_first_page_the_readme_and_the_debian_package(self):
        root, bare = self.new_root(), self.new_root()
        self.follow_first_page(root, "root")
        self.assert_readme_works(self.run_in(root, f"set -x; PS4='+ $SECONDS s: '\n{block('sh')}\nmake package"))
        shutil.copy(*root.glob("srv/paceline/build/package/*.deb"), bare / "srv/paceline.deb")
        self.run_in(bare, "apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qq install /srv/paceline.deb")
        self.assert_trained(self.run_in(bare, "cd /tmp; paceline train /usr/share/paceline/conf/fashion-mlp.toml"))

    def test_without_root(self):
        root = self.new_root()
        self.run_in(root, "chown -R nobody /srv; apt-get -qq update; mv /usr/bin/apt-get /usr/bin/apt-get.off")
        assert "Put micromamba" in self.run_in(root, "make run", "nobody", 2)
        self.add_micromamba(root)
        assert "Fashion-MNIST is not here" in self.run_in(root, "make run", "nobody", 2)
        self.run_in(root, "mv /usr/bin/apt-get.off /usr/bin/apt-get")
        self.assert_readme_works(self.run_in(root, block("sh"), "nobody"))

    def test_the_first_page_without_root(self):
        root = self.new_root()
        self.run_in(root, "chown -R nobody /srv")
        self.add_micromamba(root)
        self.follow_first_page(root, "nobody")

    def test_arm64_under_qemu(self):
        """An emulated program cannot start another, so the trainer's tasks are started as srun would."""
        root = self.new_root()
        packages = " ".join(f"{name}:arm64" for name in ARM64_LIBRARIES.split())
        script = f"""dpkg --add-architecture arm64; apt-get -qq update
            DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends {packages} qemu-user \\
                g++-aarch64-linux-gnu cmake ninja-build pkg-config libcli11-dev nlohmann-json3-dev python3-pytest \\
                dataset-fashion-mnist fortunes
            cmake --preset arm64; cmake --build --preset arm64; ctest --preset arm64 --parallel 2
            export SLURM_STEP_ID=0 SLURM_NTASKS=3 SLURM_STEP_NUM_NODES=1
            for task in 0 1 2; do
                SLURM_PROCID=$task qemu-aarch64 build/arm64/bin/paceline train conf/fashion-mlp.toml \\
                    --set train.epochs=0.3 --set 'model.hidden=[32]' &
            done; wait"""
        output = self.run_in(root, script)
        assert "100% tests passed" in output
        assert float(re.search(r"done: test accuracy (.*)%, ", output)[1]) > 78


class TestFetchContent(ProcessTest):
    def test_a_project_builds_the_readme_from_a_git_url(self):
        finding = f"""include(FetchContent)
            FetchContent_Declare(paceline GIT_REPOSITORY file://{SOURCE} GIT_TAG main)
            FetchContent_MakeAvailable(paceline)"""
        run_library_example(self, finding, BUILD / "bin/paceline")
