"""Bad input gets status 2 and one line, and leaves nothing behind."""

import os
import socket

from rig import PACELINE
from training import JOB, TrainingTest


class BadInput(TrainingTest):
    def refusal(self, *settings, **how):
        launcher, out = self.start_training(*settings, **how)
        line = self.error_line(launcher, 2)
        self.assertFalse(out.exists())
        return line

    def test_a_bad_setting_is_named(self):
        self.assertIn("did you mean cluster.workers?", self.refusal("cluster.wrokers=2"))
        self.assertIn("train.batch must be a whole number", self.refusal("train.batch=0"))
        self.assertIn("model.device: ", self.refusal("model.device=cuda"))
        self.assertIn("data.crop is 8, which would move", self.refusal("data.crop=8"))
        self.assertNotIn("\033", self.refusal("model.name=\033[2J\nmlp"))

    def test_rdma_never_falls_back(self):
        without_module = os.environ | {"PACELINE_MODULE_DIR": str(self.scratch)}
        self.assertIn("cluster.transport is rdma: ", self.refusal("cluster.transport=rdma", env=without_module))

    def test_missing_or_truncated_data_is_named(self):
        self.assertIn("data.path: cannot read /nowhere", self.refusal("data.path=/nowhere"))
        images = self.data / "train-images-idx3-ubyte.gz"
        images.write_bytes(images.read_bytes()[:-100])
        self.assertIn(f"{images} is truncated", self.refusal())

    def test_a_busy_port_is_named_and_a_free_one_can_be_used_again(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
            line = self.refusal(f"cluster.address={address}")
        self.assertIn(f"cluster.address: cannot listen on {address}: the port is busy", line)
        self.train(f"cluster.address={address}")
        self.train(f"cluster.address={address}")

    def test_each_bad_place_has_its_own_message(self):
        self.assertRegex(
            self.refusal("cluster.interface=eht0"), "cluster.interface: .* no interface called eht0; it has"
        )
        self.assertIn("no interface of this host has that address", self.refusal("cluster.address=192.0.2.77"))
        self.assertIn("cluster.coordinator is 'node1'; write HOST:PORT", self.refusal("cluster.coordinator=node1"))
        self.assertIn("cluster.min_workers is 3, but", self.refusal("cluster.min_workers=3"))

    def test_a_launcher_with_the_wrong_number_of_tasks_is_named(self):
        tasks = os.environ | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
        self.assertIn("srun started 2 tasks, but the job needs 3", self.refusal(env=tasks))
        self.assertIn("SLURM_PROCID is 'x'", self.refusal(env=tasks | {"SLURM_PROCID": "x"}))

    def test_an_earlier_run_is_never_overwritten(self):
        (self.scratch / "summary.json").write_text("mine")
        launcher = self.start(PACELINE, "train", JOB, "--set", f"data.path={self.data}", "--out", self.scratch)
        self.assertIn("earlier run", self.error_line(launcher, 2))
        self.assertEqual((self.scratch / "summary.json").read_text(), "mine")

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
            self.assertIn(cause, self.error_line(self.start(PACELINE, *words), 2))
