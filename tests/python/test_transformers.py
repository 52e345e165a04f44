"""paceline.transformers.Trainer beside the stock one."""

import json
import math
import os
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from launched import assert_all_close, launched, take_turns, weights_of
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import paceline.transformers

STOCK = None


def language_model():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, **dropouts))


def with_lora():
    settings = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model(), settings)


def texts(count):
    """They count upwards, and have unequal numbers of labels."""
    rows = [(torch.arange(8) + at) % 20 for at in range(count)]
    masks = [torch.arange(8) < 3 + at * at % 6 for at in range(count)]
    return [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.where(mask, -100)}
        for row, mask in zip(rows, masks, strict=True)
    ]


def trainer_of(options, model=language_model, callbacks=(), train_dataset=None, compute_metrics=None, **settings):
    """An epoch has 10 batches on each of two ranks. Adam's eps keeps gradients that are only rounding from counting."""
    defaults = {"output_dir": "out", "per_device_train_batch_size": 4, "num_train_epochs": 3, "learning_rate": 0.01}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    arguments = TrainingArguments(use_cpu=True, adam_epsilon=1e-4, **defaults | quiet | settings)
    kind = transformers.Trainer if options is STOCK else paceline.transformers.Trainer
    data = {"train_dataset": train_dataset or texts(80), "eval_dataset": texts(22), "compute_metrics": compute_metrics}
    return kind(model(), arguments, callbacks=list(callbacks), **data, **options or {})


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


CASES = {
    "accumulation and clipping": {"gradient_accumulation_steps": 4, "max_grad_norm": 0.3},
    "bf16": {"bf16": True},
    "lora": {"model": with_lora, "gradient_accumulation_steps": 2},
    "best model": {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
}


@pytest.mark.parametrize("case", CASES)
def test_bsp_ends_as_stock_trainer_does(case):
    def run(options):
        def script(_):
            (trainer := trainer_of(options, **CASES[case])).train()
            return weights_of(trainer.model), torch.tensor([*logged(trainer, "loss"), trainer.evaluate()["eval_loss"]])

        shutil.rmtree("out", ignore_errors=True)
        return launched(script, 2)

    want, got = run(STOCK)[0], run({})
    first = CASES[case].get("model", language_model)().state_dict()
    assert max((want[0][name] - first[name]).abs().max() for name in first) > 0.01
    assert_all_close([each[0] for each in got], want[0])
    assert_all_close([each[1] for each in got], want[1], atol=2e-4)  # Some releases round to 4 places.


class Record(TrainerCallback):
    def __init__(self):
        self.rates = {}

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.rates[state.global_step] = optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("model", [language_model, with_lora])
def test_a_run_that_is_resumed_within_its_second_epoch_is_the_unbroken_one(model):
    def run(options, checkpoint=None):
        def script(_):
            settings = {"gradient_accumulation_steps": 4, "save_strategy": "steps", "save_steps": 4}
            trainer, seen = trainer_of(options, model, [record := Record()], **settings), {}

            def note(_, args, kwargs):
                seen.setdefault(trainer.state.global_step, []).append(kwargs["input_ids"].tolist())

            trainer.model.register_forward_pre_hook(note, with_kwargs=True)
            trainer.train(checkpoint)
            return weights_of(trainer.model), {step: (seen[step], record.rates[step]) for step in range(4, 9)}

        return launched(script, 2)

    stock, unbroken = run(STOCK), run({})
    shutil.rmtree("out/checkpoint-8"), shutil.rmtree("out/checkpoint-9")
    resumed = run({}, True)
    assert [each[1] for each in resumed] == [each[1] for each in unbroken] == [each[1] for each in stock]
    assert_all_close([each[0] for each in resumed + unbroken], stock[0][0])


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
def test_evaluation_counts_each_sample_once(consistency):
    def script(_):
        def count(prediction):
            return {"firsts": prediction.label_ids[:, 0].tolist()}

        trainer = trainer_of({"consistency": consistency}, compute_metrics=count, per_device_eval_batch_size=8)
        trainer.train()
        return [trainer.evaluate(data)["eval_firsts"] for data in (texts(22), texts(24), Stream(22))]

    assert launched(script, 3) == [[[at % 20 for at in range(size)] for size in (22, 24, 22)]] * 3


class TakeTurns(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        take_turns(state.global_step)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(texts(self.count))


@pytest.mark.parametrize("data", [None, Stream(240)], ids=["list", "stream"])
@pytest.mark.parametrize("backend", ["gloo", "paceline"])
def test_stale_ranks_run_ahead_while_they_log_and_count_tokens_and_end_alike(backend, data):
    def script(_):
        settings = {"include_num_input_tokens_seen": "non_padding", "report_to": ["tensorboard"], "max_steps": 30}
        (trainer := trainer_of({"consistency": "ssp"}, callbacks=[TakeTurns()], train_dataset=data, **settings)).train()
        losses = logged(trainer, "loss")
        assert len(losses) == 30 and losses[-1] < losses[0] - 0.5
        assert max(logged(trainer, "paceline/max_staleness")) >= 1 and trainer.job.stats()["steps"] == 30
        return weights_of(trainer.model), trainer.state.num_input_tokens_seen

    (first, tokens), second = launched(script, 2, backend)
    assert_all_close([second[0]], first, atol=0)
    assert (
        tokens == second[1] == sum(int(row["attention_mask"].sum()) for row in (list(data) if data else texts(80) * 3))
    )
    assert any(b"paceline/wait_fraction" in file.read_bytes() for file in Path().rglob("events.out.*"))


@pytest.mark.parametrize("consistency", ["ssp", "asp", "local-sgd", "switch", "streaming-diloco", "gossip"])
def test_a_stale_checkpoint_has_the_weights_that_were_evaluated_and_resumes(consistency):
    options = {"consistency": consistency} | (
        {"switch_window": 1, "switch_threshold": 9} if consistency == "switch" else {}
    )
    settings = {"eval_strategy": "steps", "eval_steps": 7, "save_strategy": "steps", "save_steps": 7}

    def script(_):
        (trainer := trainer_of(options, **settings)).train()
        assert trainer.job.consistency == ("asp" if consistency == "switch" else consistency)
        return logged(trainer, "eval_loss")

    def resume(_):
        trainer = trainer_of(options, load_best_model_at_end=True, **settings)
        trainer.model.load_state_dict(safetensors.torch.load_file("out/checkpoint-14/model.safetensors"), strict=False)
        saved = trainer.evaluate()["eval_loss"]
        trainer.train("out/checkpoint-14")
        return saved, trainer.state.best_metric, trainer.evaluate()["eval_loss"]

    losses = launched(script, 2)[0]
    for saved, best, last in launched(resume, 2):
        assert math.isclose(saved, losses[1], abs_tol=1e-6) and math.isclose(best, last, abs_tol=1e-6) and last < saved


@pytest.mark.parametrize("hidden", ["checkpoint-4", "checkpoint-4/optimizer.pt"])
def test_a_checkpoint_that_one_rank_alone_sees_fails_all(hidden):
    launched(lambda _: trainer_of({}, max_steps=4, save_strategy="steps", save_steps=2).train(), 2)
    shutil.copytree("out", "other/out")
    Path("other/out", hidden).rename("hidden")

    def script(rank):
        os.chdir("other" if rank else ".")
        with pytest.raises(paceline.InputError, match=r"rank 0 would resume from checkpoint-4 .*, but rank 1 from"):
            trainer_of({}).train(True)

    launched(script, 2)
    assert json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4


def test_it_combines_with_another_subclass_and_trains_twice():
    class Both(paceline.transformers.Trainer, transformers.Seq2SeqTrainer):
        pass

    def script(_):
        arguments = transformers.Seq2SeqTrainingArguments("out", use_cpu=True, max_steps=5, report_to=[])
        trainer = Both(language_model(), arguments, train_dataset=texts(80), consistency="ssp")
        trainer.train(), trainer.train()
        assert trainer.job.steps == 5 and arguments.average_tokens_across_devices
        return weights_of(trainer.model)

    first, second = launched(script, 2)
    assert_all_close([second], first, atol=0)


def test_a_merged_model_is_trained_on_by_another_trainer_or_by_one_rank():
    def script(rank):
        (first := trainer_of({}, with_lora, max_steps=2)).train()
        merged = first.model.merge_and_unload().requires_grad_()
        trainer_of({"consistency": "ssp"}, lambda: merged, max_steps=2).train()
        weights = weights_of(merged)
        if rank == 0:
            merged(**torch.utils.data.default_collate(texts(2))).loss.backward()
            torch.optim.SGD(merged.parameters(), 0.1).step()
        return weights

    first, second = launched(script, 2)
    assert_all_close([second], first, atol=0)
