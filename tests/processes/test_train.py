"""`paceline train` when all goes well."""

import json
import os
import pty
import re
import struct
import tomllib

import pytest
from rig import PACELINE, SOURCE, TRANSPORTS
from training import JOB, TRAIN_SAMPLES, TrainingTest


def header_of(model):
    return json.loads(model[8 : 8 + struct.unpack("<Q", model[:8])[0]])


def weights_of(model):
    return memoryview(model[8 + struct.unpack("<Q", model[:8])[0] :]).cast("f")


class TestTrain(TrainingTest):
    def test_the_shipped_job_learns_fashion_mnist(self):
        data = self.finish(self.start(SOURCE / "scripts/find-data"))[0].strip()
        output = self.finish(self.start(PACELINE, "train", JOB, f"--set=data.path={SOURCE / data}"))[0]
        (out,) = (self.scratch / "runs").iterdir()
        assert json.loads((out / "summary.json").read_text())["test_accuracy"] >= 0.89
        header = header_of((out / "model.safetensors").read_bytes())
        assert json.loads(header["__metadata__"]["input_mean"]) == pytest.approx(0.2860, abs=5e-5)
        assert json.loads(header["__metadata__"]["input_std"]) == pytest.approx(0.3530, abs=5e-5)
        assert header["fc1.weight"]["shape"] == [512, 784]
        assert f"worker 1 reaches shard 0 over {TRANSPORTS[-1]}: " in output
        assert not re.search("[\r\033]", output)

    def test_the_run_folder_tells_what_happened(self):
        launcher, out = self.start_training("train.epochs=2.5", "cluster.shards=2", "cluster.transport=tcp")
        self.finish(launcher)
        assert tomllib.loads((out / "job.toml").read_text())["train"]["epochs"] == 2.5

        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        assert [(line["epoch"], line["samples"]) for line in metrics] == [(1, 640), (2, 1280), (2.5, 1600)]
        assert metrics[-1]["train_loss"] < metrics[0]["train_loss"]

        summary = json.loads((out / "summary.json").read_text())
        expected = {
            "version": 1,
            "transport": "tcp",
            "device": "cpu",
            "gpu_path": "none",
            "staleness_max": 0,
            "workers_lost": 0,
        }
        assert summary == summary | expected | metrics[-1]
        assert summary["samples_per_second"] * summary["train_seconds"] == pytest.approx(1600, abs=5e-8)
        assert 0 < summary["wait_fraction"] < 1
        # 100 pushes, in which the last bias of 4 floats is padded to a cache line.
        assert summary["bytes_pushed"] == 100 * 4 * (65 * 512 + 513 * 256 + 256 * 4 + 16)

        processes = json.loads((out / "processes.json").read_text())
        roles = [("coordinator", 0), ("shard", 0), ("shard", 1), ("worker", 0), ("worker", 1)]
        assert [(process["role"], process["rank"]) for process in processes] == roles
        for process in processes:
            assert re.search(r"^127\.0\.0\.1" + ("$" if process["role"] == "worker" else r":\d+$"), process["address"])

        events = [json.loads(line) for line in (out / "events/worker-1.jsonl").read_text().splitlines()]
        assert [event["clock"] for event in events if event.get("event") == "step"] == list(range(50))

    def test_bsp_gives_the_same_bits_on_every_transport_shard_count_and_window(self):
        for model in ("mlp", "cnn"):
            job = (f"model.name={model}", "cluster.workers=3")
            expected = self.train(*job)[1]
            assert self.train(*job, "train.seed=1")[1] != expected
            for transport in TRANSPORTS:
                for layout in (
                    ["cluster.shards=3"],
                    ["cluster.window=1", "cluster.chunk_bytes=4096"],
                    ["cluster.shards=4", "cluster.colocate=true"],
                    ["cluster.shard_threads=3"],
                ):
                    assert self.train(*job, f"cluster.transport={transport}", *layout)[1] == expected, (
                        model,
                        transport,
                        layout,
                    )

    def test_allreduce_repeats_itself_and_equals_bsp_within_rounding(self):
        job = ("cluster.workers=3", "train.epochs=0.5")
        ring = self.train(*job, "consistency.mode=allreduce")[1]
        for transport in TRANSPORTS:
            summary, again = self.train(*job, "consistency.mode=allreduce", f"cluster.transport={transport}")
            assert summary["transport"] == transport
            assert again == ring
        pairs = zip(weights_of(ring), weights_of(self.train(*job)[1]), strict=True)
        assert all(abs(ours - theirs) < 1e-5 for ours, theirs in pairs)

    def test_colocated_shards_live_in_the_workers_processes(self):
        launcher, out = self.start_training("cluster.colocate=true", "cluster.shards=3")
        self.finish(launcher)
        pids = {
            (entry["role"], entry["rank"]): entry["pid"] for entry in json.loads((out / "processes.json").read_text())
        }
        assert [pids["shard", rank] for rank in range(3)] == [pids["worker", rank] for rank in (0, 1, 0)]

    @pytest.mark.parametrize(("name", "rate"), [("sgd", 0.05), ("adam", 0.001), ("adamw", 0.001), ("adagrad", 0.01)])
    @pytest.mark.parametrize("mode", ["bsp", "ssp", "asp", "allreduce"])
    def test_one_job_file_suits_every_mode_and_optimizer(self, mode, name, rate):
        summary = self.train(f"consistency.mode={mode}", f"optimizer.name={name}", f"optimizer.lr={rate}")[0]
        assert summary["test_accuracy"] > 0.95
        assert summary["samples"] - 2 * TRAIN_SAMPLES in range(3 * 16)

    def test_a_straggler_is_waited_for_as_far_as_the_mode_says(self):
        slow = ("straggler.kind=fixed", "straggler.delay_ms=100", "train.epochs=0.5", "consistency.staleness=2")
        bsp, ssp, asp = (self.train(*slow, f"consistency.mode={mode}")[0] for mode in ("bsp", "ssp", "asp"))
        assert bsp["train_seconds"] >= 10 * 0.1
        assert (bsp["staleness_max"], ssp["staleness_max"]) == (0, 2)
        assert asp["staleness_max"] > 2

    def test_batch_norm_statistics_follow_from_the_weights_alone(self):
        frozen = ("model.name=resnet20", "optimizer.lr=0", "train.epochs=0.1")
        summary, model = self.train(*frozen, "cluster.workers=1")
        assert header_of(model)["layer3.0.downsample.1.running_var"]["shape"] == [64]
        other, same = self.train(*frozen, "cluster.workers=3", "consistency.mode=asp", "data.flip=true")
        assert same == model
        assert other["test_loss"] == pytest.approx(summary["test_loss"], abs=5e-8)
        assert self.train("model.name=resnet20", "data.crop=1")[0]["test_accuracy"] > 0.95

    def test_a_terminal_gets_a_bar(self):
        screen, terminal = pty.openpty()
        self.cleanups.callback(os.close, screen)
        self.cleanups.callback(os.close, terminal)
        self.finish(self.start_training(stdout=terminal, env=os.environ | {"TERM": "xterm"})[0])
        assert re.search(r"\r\[[#.]{20}\] +\d+%", os.read(screen, 65536).decode())

    def test_an_openssl_without_algorithms_is_named(self):
        settings = self.scratch / "openssl.cnf"
        settings.write_text("openssl_conf = a\n[a]\nproviders = b\n[b]\nnull = c\n[c]\nactivate = 1\n")
        launcher = self.start_training(env=os.environ | {"OPENSSL_CONF": str(settings)})[0]
        assert "check the providers in its openssl.cnf" in self.error_line(launcher, 2)

    def test_the_doctor_tries_each_transport_and_device(self):
        output = self.finish(self.start(PACELINE, "doctor", env=os.environ | {"PACELINE_MODULE_DIR": "/nowhere"}))[0]
        for name in (*TRANSPORTS, "tls", "cpu"):
            assert re.search(f"{name} +works", output)
        assert re.search("rdma +no .*(libibverbs1|-DPACELINE_VERBS=ON)", output)
