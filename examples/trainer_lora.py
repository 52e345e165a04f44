"""Fine-tunes a language model on a text file, with Hugging Face's Trainer and LoRA. It needs the package peft too.

    torchrun --nproc-per-node 2 trainer_lora.py /usr/share/common-licenses/GPL-3 --consistency ssp

It resumes if it is run again. Only the line that makes the Trainer is Paceline's.
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import paceline.transformers

LENGTH = 64
HELD_OUT = 8


def main(arguments: argparse.Namespace) -> None:
    text = " ".join(arguments.text.read_text(encoding="utf-8-sig").split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    if len(tokens) < 20 * LENGTH:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, and at least {20 * LENGTH} are needed")
    pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.unfold(0, LENGTH, LENGTH)]

    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(arguments.model), peft.LoraConfig(task_type="CAUSAL_LM")
    )
    settings = TrainingArguments(
        str(arguments.out),
        use_cpu=not torch.cuda.is_available(),
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        learning_rate=3e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=20,
        eval_on_start=True,
        save_steps=20,
    )
    data = {"train_dataset": pieces[HELD_OUT:], "eval_dataset": pieces[:HELD_OUT]}
    trainer = paceline.transformers.Trainer(model, settings, **data, consistency=arguments.consistency)
    trainer.train(resume_from_checkpoint=any(arguments.out.glob("checkpoint-*")))
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on Hugging Face, or a folder")
    parser.add_argument("--consistency", default="bsp")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    main(parser.parse_args())
