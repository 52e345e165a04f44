"""Stages, the switch, local steps, quorums and plugins in real jobs."""

import os
import re
import signal
import tomllib

import pytest
from rig import BUILD, PACELINE, PROBE, TRANSPORTS
from test_train import weights_of
from training import JOB, TRAIN_SAMPLES, TrainingTest, metrics_of, model_of, pids_of, summary_of

PLUGIN = BUILD / "examples/libforgetful.so"
MODES = ("dssp", "k-sync", "k-batch-sync", "k-async", "k-batch-async", "local-sgd", "diloco", "switch")
MODES += ("streaming-diloco", "gossip")
SWITCH = "consistency.mode=switch"


def staged(*modes):
    ends = [f"switch_latest={number / len(modes)}" for number in range(1, len(modes) + 1)]
    return [f"stage.{at + 1}.{setting}" for at, mode in enumerate(modes) for setting in (f"mode={mode}", ends[at])]


class TestOnEveryTransport(TrainingTest):
    """`make test-rdma-slow` runs these in the guest too. test_failures has the other modes."""

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_each_mode_loses_a_worker_is_stopped_and_resumes(self, transport, mode):
        job = (f"cluster.transport={transport}", f"consistency.mode={mode}")
        launcher, out = self.start_under_way(*job, "cluster.workers=3", "consistency.quorum=2")
        os.kill(pids_of(out)["worker", 0], signal.SIGKILL)
        self.read_until(launcher.stderr, "goes on")
        self.wait_for_epochs(out, 1)
        launcher.terminate()
        self.finish(launcher, 143)
        epochs = f"train.epochs={len(metrics_of(out)) + 1.5}"
        output = self.finish(self.start_training(*job, epochs, out=out, resume=True)[0])[0]
        assert re.search(r"resuming at [1-9]", output)
        summary = summary_of(out)
        assert (summary["transport"], summary["workers_lost"]) == (transport, 1)
        assert summary["test_accuracy"] > 0.95

    def test_a_table_moves_between_ring_and_shards_again_and_again(self):
        expected = weights_of(self.train("train.epochs=1", "cluster.transport=tcp")[1])
        for transport in TRANSPORTS:
            stages = staged("bsp", "allreduce", "bsp", "allreduce", "bsp")
            summary, model = self.train(*stages, "train.epochs=1", f"cluster.transport={transport}")
            assert [switch["epoch"] for switch in summary["switches"]] == [0.2, 0.4, 0.6, 0.8]
            pairs = zip(weights_of(model), expected, strict=True)
            assert all(abs(ours - theirs) < 1e-5 for ours, theirs in pairs)

    def test_a_table_moves_between_gossip_streaming_and_shards(self):
        stages = staged("gossip", "streaming-diloco", "gossip", "allreduce", "asp")
        for transport in TRANSPORTS:
            summary = self.train(*stages, "train.epochs=5", "cluster.workers=3", f"cluster.transport={transport}")[0]
            assert len(summary["switches"]) == 4
            assert summary["test_accuracy"] > 0.95


class TestSwitch(TrainingTest):
    def test_it_says_when_and_why(self):
        launcher, out = self.start_training(SWITCH, "consistency.switch_threshold=1e-9", "train.epochs=10")
        assert "switching to asp at epoch 3.00, since the stage reached its latest" in self.finish(launcher)[0]
        summary = summary_of(out)
        assert (summary["switched_at_epoch"], len(summary["switches"])) == (3, 1)
        assert "latest point, 30% of the job" in summary["switch_reason"]
        assert metrics_of(out)[0]["samples"] == TRAIN_SAMPLES * 0.95
        assert summary["validation_loss"] < metrics_of(out)[0]["validation_loss"]

        # Validations come every 152 samples, and two changes take three.
        eager = (SWITCH, "consistency.switch_threshold=1", "consistency.switch_window=2", "train.epochs=10")
        summary = self.train(*eager)[0]
        assert summary["switched_at_epoch"] == 480 / 608
        assert "the validation loss settled" in summary["switch_reason"]
        assert self.train(*eager, "consistency.switch_earliest=0.19")[0]["switched_at_epoch"] == 2
        assert self.train()[0]["switched_at_epoch"] is None

    def test_a_job_stopped_before_or_after_it_ends_with_the_same_bits(self):
        # One worker, since only then does ASP repeat itself.
        job = (
            SWITCH,
            "cluster.workers=1",
            "train.epochs=8",
            "consistency.switch_latest=0.5",
            "consistency.switch_threshold=0.001",
        )
        summary, model = self.train(*job)
        assert "settled" in summary["switch_reason"]
        assert 2.5 < summary["switched_at_epoch"] < 4
        for epochs_more in (0, 4):
            launcher, out = self.start_under_way(*job, "straggler.base_ms=15")
            self.wait_for_epochs(out, epochs_more)
            launcher.terminate()
            assert ("switching" in self.finish(launcher, 143)[0]) == (epochs_more > 0)
            output = self.finish(self.start_training(*job, "cluster.shards=2", out=out, resume=True)[0])[0]
            assert ("switching" in output) == (epochs_more == 0)
            assert model_of(out) == model
            assert summary_of(out)["switches"] == summary["switches"]

    def test_after_it_a_worker_may_join_and_the_first_ones_die(self):
        launcher, out = self.start_under_way(SWITCH, "consistency.switch_latest=1e-5", "consistency.local_steps=2")
        self.read_until(launcher.stdout, "switching to asp")
        joiner = self.start(PACELINE, "join", out)
        self.wait_for(lambda: joiner.pid in pids_of(out).values())
        self.wait_for_epochs(out)
        for rank in (0, 1):
            os.kill(pids_of(out)["worker", rank], signal.SIGKILL)
        assert "test accuracy 100.00%" in self.read_until(joiner.stdout, "test accuracy")

    def test_stages_in_a_file_take_the_rest_from_consistency(self):
        job = self.scratch / "staged.toml"
        job.write_text(JOB.read_text() + '[[stage]]\nswitch_latest = 0.5\n[[stage]]\nMode = "ssp"\n')
        words, out = self.command("consistency.staleness=1", "straggler.kind=fixed", "straggler.delay_ms=10")
        output = self.finish(self.start(*[job if word == JOB else word for word in words]))[0]
        assert "mode bsp, then ssp" in output
        assert summary_of(out)["staleness_max"] == 1
        saved = tomllib.loads((out / "job.toml").read_text())
        assert saved["consistency"]["staleness"] == 1
        assert saved["stage"] == [{"switch_latest": 0.5}, {"mode": "ssp"}]


class TestOthers(TrainingTest):
    def assert_close(self, one, other, tolerance):
        pairs = zip(weights_of(one), weights_of(other), strict=True)
        assert all(abs(ours - theirs) < tolerance for ours, theirs in pairs)

    def test_local_steps_of_one_worker_are_plain_training_with_any_optimizer(self):
        for optimizer in (
            ("optimizer.weight_decay=0.1",),
            ("optimizer.name=adamw", "optimizer.lr=1e-3", "optimizer.eps=1e-3"),
        ):
            job = (*optimizer, "cluster.workers=1", "train.epochs=0.5")
            self.assert_close(self.train(*job, "consistency.mode=local-sgd")[1], self.train(*job)[1], 1e-5)

    def test_one_local_step_is_bsp_and_with_the_outer_optimizer_nesterov(self):
        job = (
            "optimizer.momentum=0",
            "optimizer.schedule=constant",
            "train.epochs=0.5",
            "train.batch_by_worker=[24, 8]",
        )
        local = (*job, "consistency.local_steps=1")
        self.assert_close(self.train(*local, "consistency.mode=allreduce")[1], self.train(*job)[1], 1e-5)
        nesterov = self.train(*job, "optimizer.lr=0.035", "optimizer.momentum=0.9", "optimizer.nesterov=true")[1]
        outer = ("consistency.mode=diloco", "consistency.outer_lr=0.7", "consistency.outer_momentum=0.9")
        self.assert_close(self.train(*local, *outer)[1], nesterov, 1e-5)

    def test_dilocos_own_momentum_starts_low(self):
        job = ("optimizer.momentum=0", "train.epochs=0.1", "consistency.local_steps=1")
        plain, warming, whole = (
            self.train(*job, "consistency.mode=diloco", *momentum)[0]["test_loss"]
            for momentum in (["consistency.outer_momentum=0"], [], ["consistency.outer_momentum=0.5"])
        )
        assert whole < warming < plain

    def test_the_optimizers_momentum_is_not_taken_for_the_outer_ones(self):
        launcher, out = self.start_training("train.epochs=0.2")
        self.finish(launcher)
        before = model_of(out)
        still = ("consistency.mode=diloco", "optimizer.lr=0")
        self.finish(self.start_training(*still, out=out, resume=True)[0])
        assert model_of(out) == before

    def test_local_steps_push_less_under_any_scheduler(self):
        every_step = self.train()[0]["bytes_pushed"]
        for mode in ("bsp", "ssp", "asp", "k-batch-async"):
            summary = self.train(f"consistency.mode={mode}", "consistency.local_steps=5")[0]
            assert summary["bytes_pushed"] / summary["samples"] == pytest.approx(every_step / 1280 / 5, abs=5e-8)
            assert summary["test_accuracy"] > 0.95

    def test_workers_with_other_batches_evaluate_alike(self):
        frozen = ("model.name=resnet20", "optimizer.lr=0", "train.epochs=0.1")
        summary, model = self.train(*frozen, "train.batch_by_worker=[7, 30]")
        assert summary["samples"] == 74
        assert model == self.train(*frozen)[1]

    def test_a_worker_that_is_always_late_is_told(self):
        launcher, out = self.start_training(
            "consistency.mode=k-sync",
            "straggler.kind=fixed",
            "straggler.base_ms=2",
            "straggler.delay_ms=15",
            "train.epochs=8",
        )
        assert "the last 20 pushes of worker 0 were dropped" in self.finish(launcher)[1]
        assert summary_of(out)["pushes_dropped"] >= 20

    def test_what_makes_no_sense_is_refused(self):
        for settings, cause in (
            (
                ("consistency.mode=asp", "consistency.correction=dana", "optimizer.name=adagrad"),
                "needs a rule with momentum",
            ),
            (("consistency.mode=k-async", "consistency.correction=dutta"), "a quorum applies their mean"),
            (("consistency.mode=k-sync", "consistency.quorum=3"), "waits for different workers, and there are 2"),
            (("consistency.mode=dssp", "consistency.staleness_max=3"), "must be 1 to 1000 above"),
            ((SWITCH, "data.validation=0"), "the switch goes by the validation loss"),
            ((SWITCH, "data.validation=1e-9"), "leaves one side with none"),
            ((SWITCH, "consistency.switch_earliest=0.5"), "after switch_latest"),
            (("stage.1.mode=bsp", "stage.2.mode=asp"), "stage 1 is not the last, so it needs switch_latest"),
            (("stage.3.mode=bsp",), "with N from 1 to 1"),
            (("stage.1.stalenes=1",), "did you mean consistency.staleness?"),
            (("train.batch_by_worker=[16, 0]",), "must be a whole number from 1"),
            (("consistency.plugin=absent.so",), "the plugin absent.so does not load"),
            ((f"consistency.plugin={PLUGIN}", "consistency.plugin_settings=odlest=1"), "but not odlest"),
            ((f"consistency.plugin={PLUGIN}", "consistency.plugin_settings=oldest"), "NAME=VALUE"),
            ((f"consistency.plugin={PLUGIN}", "consistency.plugin_settings=" + "a=1," * 250), "at most 1000 bytes"),
        ):
            launcher, out = self.start_training(*settings)
            assert cause in self.error_line(launcher, 2)
            assert not out.exists()
        self.train("consistency.correction=dutta")  # BSP has no use for it.

    def test_a_plugin_schedules_by_its_own_settings(self):
        slow = (f"consistency.plugin={PLUGIN}", "straggler.kind=fixed", "straggler.delay_ms=30", "cluster.shards=2")
        summary = self.train(*slow, "consistency.plugin_settings=lead=2")[0]
        assert (summary["staleness_max"], summary["pushes_dropped"]) == (2, 0)
        assert summary["test_accuracy"] > 0.95
        assert (
            self.train(*slow, "train.epochs=1", "consistency.plugin_settings=lead=5, oldest=0.4")[0]["pushes_dropped"]
            > 0
        )

    def test_a_served_shard_loads_only_the_plugins_that_it_was_given(self):
        servers, address = self.serve("--plugin", PLUGIN)
        assert self.finish(self.start(PROBE, "tcp", "plugged", address, PLUGIN.name))[0] == "1\n"
        self.finish(servers)
        for name in (PLUGIN.name, PLUGIN):
            servers, address = self.serve()
            assert "was not given to the shard" in self.finish(self.start(PROBE, "tcp", "plugged", address, name), 1)[1]
