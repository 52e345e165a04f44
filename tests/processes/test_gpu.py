"""GPU workers on the strict GPU, and what a host without a GPU says. test_gpu_rdma has GPUDirect."""

import os
import re
import signal

import pytest
from rig import BUILD, PACELINE, SOURCE, TRANSPORTS
from strict_gpu import RDMA_WAIT, TRIAL_WAITS, StrictGpuTest, result_of
from training import model_of, pids_of

CNN = ("model.name=cnn", "cluster.transport=tcp", "data.crop=1", "data.flip=true")
LOCAL_WAITS = ("the download of a local optimizer", "the upload of a local optimizer")
HAS_CUDA = (BUILD / "lib/paceline/libpaceline_cuda.so").exists()


def waits_in_the_source():
    """All but those of the checks, which are no part of a worker."""
    files = [
        *(SOURCE / "runtime").rglob("*.?pp"),
        *(SOURCE / "train").rglob("*.?pp"),
        *(SOURCE / "models").rglob("*.?pp"),
    ]
    calls = re.compile(r'[.>](?:wait|follow|wait_for_rdma_writes)\([^;"]*"([^"]+)"\)')
    return [name for file in files if file.stem != "gpu_checks" for name in calls.findall(file.read_text())]


class TestOnTheStrictGpu(StrictGpuTest):
    def test_cnn_gets_the_bits_of_the_cpu_and_needs_every_wait_for_that(self):
        expected = result_of(*self.train(*CNN))
        summary, model, output = self.train_on_gpu(*CNN)
        assert result_of(summary, model) == expected
        assert (summary["device"], summary["gpu_path"]) == ("cuda", "staging")
        assert "worker 1 moves table 'model' to and from its GPU by staging (tcp carries only" in output
        waits = self.waits()
        assert sorted([*waits, RDMA_WAIT, *TRIAL_WAITS, *LOCAL_WAITS]) == sorted(waits_in_the_source())
        for wait in waits:
            self.assert_spoilt_without(wait, expected, *CNN)

    def test_a_lost_shard_changes_no_bit(self):
        for transport in TRANSPORTS:
            self.assert_outlives_a_shard(f"cluster.transport={transport}")

    def test_a_local_optimizer_is_saved_and_resumed_and_needs_its_waits_for_that(self):
        job = ("consistency.mode=local-sgd", "consistency.local_steps=5", "optimizer.schedule=constant")
        job += ("optimizer.name=adam", "optimizer.lr=0.001")

        def resumed(**variables):
            out = None
            for epochs in (1, 2):
                settings = ("model.device=cuda", *job, f"train.epochs={epochs}")
                launcher, out = self.start_training(*settings, out=out, resume=epochs > 1, env=self.strict(**variables))
                launcher.communicate()
            return launcher.returncode == 0 and model_of(out)

        expected = self.train(*job)[1]
        assert resumed() == expected
        for wait in LOCAL_WAITS:
            assert resumed(STRICT_GPU_IGNORES=wait) != expected, wait

    def test_predictions_are_those_of_the_cpu(self):
        launcher, out = self.start_training("model.name=resnet20", "train.epochs=0.2")
        self.finish(launcher)
        command = (PACELINE, "predict", out, self.data, "--device")
        on_cpu, on_gpu = (self.finish(self.start(*command, name, env=self.strict()))[0] for name in ("cpu", "cuda"))
        assert on_gpu == on_cpu
        assert self.waits()

    def test_a_step_neither_waits_for_the_device_nor_blocks_the_loop_nor_copies_unpinned_memory(self):
        waits_for_all = []
        for epochs in (0.5, 3):
            self.train_on_gpu(*CNN, f"train.epochs={epochs}")
            lines = [line for line in self.log.read_text().splitlines() if "waits for" not in line]
            assert set(lines) == {"a wait for the whole device"}  # As memory is freed at the end.
            waits_for_all.append(lines)
        # A process may end before it has freed everything, but the longer run takes 100 steps more.
        assert len(waits_for_all[1]) < len(waits_for_all[0]) + 20

    def test_resnet20_gets_the_bits_of_the_cpu_on_shards_and_on_a_ring(self):
        for mode in ("bsp", "allreduce"):
            job = ("model.name=resnet20", "train.epochs=1.2", f"consistency.mode={mode}", "cluster.shards=2")
            assert result_of(*self.train_on_gpu(*job)) == result_of(*self.train(*job))

    def test_stages_and_local_steps_get_the_bits_of_the_cpu(self):
        stages = ("1.mode=allreduce", "1.switch_latest=0.3", "2.mode=diloco", "2.switch_latest=0.7", "3.mode=bsp")
        job = (*CNN, *(f"stage.{setting}" for setting in stages), "stage.2.local_steps=2", "train.batch_by_worker=[9]")
        assert result_of(*self.train_on_gpu(*job)) == result_of(*self.train(*job))

    def test_streaming_with_int4_gets_the_bits_of_the_cpu(self):
        job = (*CNN, "consistency.mode=streaming-diloco", "cluster.compression=int4")
        assert result_of(*self.train_on_gpu(*job)) == result_of(*self.train(*job))

    def test_stale_modes_learn(self):
        for mode in ("ssp", "asp", "gossip"):
            assert self.train_on_gpu(f"consistency.mode={mode}")[0]["test_accuracy"] > 0.95

    def test_a_job_stopped_on_a_gpu_goes_on_on_the_cpu_to_the_same_bits(self):
        job = (*CNN, "train.epochs=6", "straggler.base_ms=5")
        launcher, out = self.start_under_way(*job, env=self.strict())
        launcher.terminate()
        assert "computes on GPU" in self.finish(launcher, 143)[0]
        self.finish(self.start_training(*job, out=out, resume=True)[0])
        assert model_of(out) == self.train(*job)[1]

    def test_a_ring_loses_a_worker_and_a_late_one_takes_the_gpu_that_is_free(self):
        environment = self.strict(STRICT_GPU_COUNT=3)
        launcher, out = self.start_under_way("consistency.mode=allreduce", "cluster.workers=3", env=environment)
        os.kill(pids_of(out)["worker", 1], signal.SIGKILL)
        self.read_until(launcher.stderr, "goes on")
        self.wait_for_epochs(out)
        joiner = self.start(PACELINE, "join", out, env=environment)
        self.read_until(joiner.stdout, "worker 3 computes on GPU 1")
        self.wait_for(lambda: joiner.pid in pids_of(out).values())
        self.wait_for_epochs(out)
        launcher.terminate()
        assert re.search(r"test accuracy 100.00%, [\d.]+ s\n(?!(.|\n)*test accuracy)", self.finish(launcher, 143)[0])
        assert "unpinned" not in self.log.read_text()

    def test_gpus_are_dealt_and_workers_that_share_one_say_so(self):
        output = self.train_on_gpu("cluster.workers=5", "cluster.shards=2", STRICT_GPU_COUNT=3)[2]
        assert sorted(set(re.findall(r"computes on GPU (\d)", output))) == sorted("012")
        assert output.count("shares its GPU") == 2

    def test_a_gpu_that_does_not_open_is_passed_over(self):
        output = self.train_on_gpu("cluster.workers=1", STRICT_GPU_REFUSES="open 0")[2]
        assert re.search("computes on GPU 1 .*, since the strict GPU refuses to open 0", output)
        launcher = self.start_training(env=self.strict(STRICT_GPU_REFUSES="open 0, open 1"))[0]
        assert re.search("computes on the CPU .*, since the strict GPU refuses to open", self.finish(launcher)[0])

    def test_memory_that_cannot_be_pinned_is_only_slower(self):
        _, model, output = self.train_on_gpu(STRICT_GPU_REFUSES="pin")
        assert "refuses to pin, so staging is slower" in output
        assert model == self.train()[1]

    def test_the_switch_for_gpu_direct_takes_only_0_and_1(self):
        launcher = self.start_training(env=self.strict(PACELINE_GPU_DIRECT="off"))[0]
        assert "PACELINE_GPU_DIRECT is 'off', but must be 0 or 1" in self.error_line(launcher, 2)

    def test_too_little_memory_is_explained(self):
        for mebibytes, batch in ((1, 16), (8, 4096)):  # For the table, and then for the passes.
            launcher = self.start_training(f"train.batch={batch}", env=self.strict(STRICT_GPU_MIB=mebibytes))[0]
            assert re.search(f"GPU . has too little memory: .* of its {mebibytes} MiB", self.error_line(launcher, 2))

    def test_the_doctor_passes_a_good_gpu_and_fails_a_bad_one(self):
        output = self.finish(self.start(PACELINE, "doctor", "--gpu", env=self.strict()))[0]
        assert len(re.findall(r"ok +with a shard over \w+ by staging: .* differ by 0.0e", output)) == 2 * len(
            TRANSPORTS
        )
        assert "the GPU passed every check" in output
        doctor = self.start(PACELINE, "doctor", "--gpu", env=self.strict(STRICT_GPU_IGNORES="a copy of the weights"))
        self.read_until(doctor.stdout, "FAILED with a shard")


class TestWithoutAGpu(StrictGpuTest):
    def test_auto_takes_the_cpu_and_says_why(self):
        output = self.finish(self.start_training()[0])[0]
        cause = "NVIDIA driver" if HAS_CUDA else "build Paceline where the CUDA toolkit is installed"
        assert re.search(f"worker 1 computes on the CPU .*, since .*{cause}", output)
        assert cause in self.error_line(self.start(PACELINE, "doctor", "--gpu"), 2)

    @pytest.mark.skipif(not HAS_CUDA, reason="this build has no CUDA")
    def test_a_driver_that_is_too_old_is_named(self):
        old = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "tests/old_driver")}
        line = self.error_line(self.start_training("model.device=cuda", env=old)[0], 2)
        assert re.search(
            r"model.device: the NVIDIA driver is too old: it runs CUDA 11.4, and this build needs \d", line
        )
