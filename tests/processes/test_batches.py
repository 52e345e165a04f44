"""`paceline train` from `paceline batches`."""

import os
import signal
import struct

import pytest
from rig import BUILD, PACELINE, free_port
from training import JOB, TrainingTest, model_of, pids_of, summary_of

HAS_ARROW = (BUILD / "lib/paceline/libpaceline_arrow.so").exists()


class TestWithoutArrow(TrainingTest):
    def test_each_use_says_how_to_get_it(self):
        self.setenv("PACELINE_MODULE_DIR", str(self.scratch))
        (self.scratch / "a.parquet").write_text("PAR1")
        for process in (
            self.start(PACELINE, "batches", JOB),
            self.start_training("data.path=a.parquet")[0],
            self.start_training("data.path=grpc://127.0.0.1:1")[0],
        ):
            assert "needs Arrow" in (error := self.error_line(process, 2))
            assert "make build" in error


@pytest.mark.skipif(not HAS_ARROW, reason="this build has no Arrow")
class TestService(TrainingTest):
    @pytest.fixture(autouse=True)
    def port(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.served = f"data.path=grpc://{self.address}"

    def service(self, path=None):
        service = self.start(PACELINE, "batches", JOB, f"--set=data.path={path or self.data}", "--listen", self.address)
        self.read_until(service.stdout, "listens on")
        return service

    def write_table(self, rows):
        lines = (f"{row % 7},{row * 37 % 11 / 4},{'abc'[row % 3]}\n" for row in rows)
        (self.scratch / "table.csv").write_text("x,y,label\n" + "".join(lines))
        return self.scratch / "table.csv"

    @pytest.mark.parametrize(
        "settings",
        [
            (),
            ("data.sharding=distribution-aware", "data.batches=representative", "data.crop=1", "data.flip=true"),
            ("data.sharding=hashed", "data.batches=loss-aware", "data.validation=0.1", "cluster.workers=3"),
            ("model.name=resnet20", "train.epochs=0.1"),
        ],
    )
    def test_a_run_has_the_bits_of_a_local_one(self, settings):
        self.service()
        (summary, model), (local_summary, local_model) = self.train(self.served, *settings), self.train(*settings)
        assert model == local_model
        assert summary["test_loss"] == local_summary["test_loss"]

    def test_batches_of_over_4_mb_arrive(self):
        (self.scratch / "wide").mkdir()
        pixels = os.urandom(80 * 256 * 256)
        (self.scratch / "wide/images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 80, 256, 256) + pixels)
        (self.scratch / "wide/labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 80) + bytes([0, 1] * 40))
        self.service(self.scratch / "wide")
        settings = ("train.batch=300", "model.hidden=[]", "train.epochs=20", "optimizer.lr=1e-5")
        assert self.train(self.served, *settings)[1] == self.train("data.path=wide", *settings)[1]

    def test_a_restart_of_the_service_and_of_the_job_costs_no_sample(self):
        service = self.service()
        launcher, out = self.start_under_way(self.served, "train.epochs=30")
        service.kill()
        assert "does not answer; waiting" in launcher.stderr.readline()
        service = self.service()
        self.wait_for_epochs(out)
        launcher.terminate()
        self.finish(launcher, 143)
        service.terminate()
        self.finish(service, 143)
        self.service()
        self.finish(self.start_training(self.served, "train.epochs=30", out=out, resume=True)[0])
        assert model_of(out) == self.train("train.epochs=30")[1]
        assert summary_of(out)["workers_lost"] == 0
        accuracy = f"accuracy {100 * summary_of(out)['test_accuracy']:.2f}%"
        assert self.finish(self.start(PACELINE, "eval", out))[0].startswith(accuracy)

    def test_it_follows_workers_that_come_and_go(self):
        self.service()
        _, out = self.start_under_way(self.served)
        self.start(PACELINE, "join", out)
        self.wait_for(lambda: ("worker", 2) in pids_of(out))
        for rank in (0, 1):
            self.wait_for_epochs(out)
            os.kill(pids_of(out)["worker", rank], signal.SIGKILL)
        self.wait_for_epochs(out, 3)

    def test_other_data_is_refused_in_a_run_and_added_rows_are_taken_on_resuming(self):
        service = self.service(self.write_table(range(600)))
        launcher, out = self.start_under_way(self.served, "checkpoint.every_seconds=0.1")
        self.wait_for(lambda: list(out.glob("checkpoints/*.ckpt")))
        service.kill()
        service = self.service(self.write_table(reversed(range(600))))
        assert "has changed since the job started" in self.finish(launcher, 2)[1]
        for rows, status, words in ((range(1, 600), 2, "changed or are gone"), (range(700), 0, "100 more samples")):
            service.kill()
            service.wait()
            service = self.service(self.write_table(rows))
            resumed = self.start_training(self.served, "train.epochs=1", out=out, resume=True)[0]
            assert words in "".join(self.finish(resumed, status))

    def test_a_frozen_service_fails_the_job_by_name(self):
        service = self.service()
        launcher, _ = self.start_under_way(self.served, "cluster.wait_seconds=6")
        service.send_signal(signal.SIGSTOP)
        assert f"the batch service at grpc://{self.address} has not answered for 3 s" in self.finish(launcher, 1)[1]

    def test_mistakes_are_named(self):
        def error_of(*settings, status=2, **how):
            return self.finish(self.start_training(self.served, *settings, **how)[0], status)[1]

        assert "see that `paceline batches` runs there" in error_of("cluster.join_seconds=1", status=1)
        self.service(self.write_table(range(100)))
        other = os.environ | {"PACELINE_SECRET": "another-secret-of-the-tests"}
        assert "is not this process's" in (error := error_of(env=other))
        assert len(error.splitlines()) == 1, error
        assert "has no column 'z'" in error_of("data.label=z")
        assert "data.test belongs in the batch service's job file" in error_of(f"data.test={self.data}")
        assert "is no grpc://HOST:PORT" in error_of("data.path=grpc://127.0.0.1")
        assert "the port is busy" in self.error_line(self.start(PACELINE, "batches", JOB, "--listen", self.address), 2)
