"""Bad input gets status 2 and one line, and leaves nothing behind."""

import os
import re
import socket

from rig import PACELINE
from training import JOB, TrainingTest


class TestBadInput(TrainingTest):
    def refusal(self, *settings, **how):
        launcher, out = self.start_training(*settings, **how)
        line = self.error_line(launcher, 2)
        assert not out.exists()
        return line

    def test_a_bad_setting_is_named(self):
        assert "did you mean cluster.workers?" in self.refusal("cluster.wrokers=2")
        assert "train.batch must be a whole number" in self.refusal("train.batch=0")
        assert "model.device: " in self.refusal("model.device=cuda")
        assert "data.crop is 8, which would move" in self.refusal("data.crop=8")
        assert "\033" not in self.refusal("model.name=\033[2J\nmlp")

    def test_rdma_never_falls_back(self):
        without_module = os.environ | {"PACELINE_MODULE_DIR": str(self.scratch)}
        assert "cluster.transport is rdma: " in self.refusal("cluster.transport=rdma", env=without_module)

    def test_missing_or_truncated_data_is_named(self):
        assert "data.path: cannot read /nowhere" in self.refusal("data.path=/nowhere")
        images = self.data / "train-images-idx3-ubyte.gz"
        images.write_bytes(images.read_bytes()[:-100])
        assert f"{images} is truncated" in self.refusal()

    def test_a_busy_port_is_named_and_a_free_one_can_be_used_again(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
            line = self.refusal(f"cluster.address={address}")
        assert f"cluster.address: cannot listen on {address}: the port is busy" in line
        self.train(f"cluster.address={address}")
        self.train(f"cluster.address={address}")

    def test_each_bad_place_has_its_own_message(self):
        assert re.search(
            "cluster.interface: .* no interface called eht0; it has", self.refusal("cluster.interface=eht0")
        )
        assert "no interface of this host has that address" in self.refusal("cluster.address=192.0.2.77")
        assert "cluster.coordinator is 'node1'; write HOST:PORT" in self.refusal("cluster.coordinator=node1")
        assert "cluster.min_workers is 3, but" in self.refusal("cluster.min_workers=3")

    def test_a_launcher_with_the_wrong_number_of_tasks_is_named(self):
        tasks = os.environ | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
        assert "srun started 2 tasks, but the job needs 3" in self.refusal(env=tasks)
        assert "SLURM_PROCID is 'x'" in self.refusal(env=tasks | {"SLURM_PROCID": "x"})

    def test_an_earlier_run_is_never_overwritten(self):
        (self.scratch / "summary.json").write_text("mine")
        launcher = self.start(PACELINE, "train", JOB, "--set", f"data.path={self.data}", "--out", self.scratch)
        assert "earlier run" in self.error_line(launcher, 2)
        assert (self.scratch / "summary.json").read_text() == "mine"

    def test_bad_arguments_are_named(self):
        for words, cause in (
            (["train"], "JOB is required"),
            (["train", JOB, "--resume"], "--resume needs --out"),
            (["train", JOB, "--set", f"data.path={self.data}", "--resume", "--out", "typo"], "there is no run in typo"),
            (["join", "typo"], "there is no run in typo"),
            (["status", "typo"], "there is no run in typo"),
            (["serve", "--workers", "0"], "a job has 1 to"),
            (["serve", "--shard", "1"], "requires --coordinator"),
            (["trian"], "trian"),
            (["train", "absent.toml"], "cannot read absent.toml"),
            (["train", self.data], "Is a directory"),
        ):
            assert cause in self.error_line(self.start(PACELINE, *words), 2)
