"""Fine-tunes BERT-Tiny with Hugging Face's Trainer, stock or Paceline's, to tell which file a fortune is from.

    torchrun --nproc-per-node 4 trainer_train.py ssp --delay-ms 50

Prints one JSON line, with the seconds from the first step to the end of the last, and the evaluation loss.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import BertForSequenceClassification, BertTokenizer, TrainerCallback, TrainingArguments

import paceline.transformers

TEXT = Path("/usr/share/games/fortunes")
PRETRAINED = "google/bert_uncased_L-2_H-128_A-2"
HELD_OUT = 1024


class Straggler(TrainerCallback):
    """Delays worker c mod P at step c."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self.began = seconds, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        torch.distributed.barrier()
        self.began = time.monotonic()

    def on_step_begin(self, args: TrainingArguments, state: Any, *_: Any, **__: Any) -> None:
        time.sleep(self._seconds * (state.global_step % args.world_size == args.process_index))


def fortunes() -> tuple[list[dict[str, Any]], int]:
    """In a fixed random order, with the number of topics."""
    files = sorted(path for path in TEXT.iterdir() if path.is_file() and not path.suffix)
    texts = [(at, text) for at, file in enumerate(files) for text in file.read_text(errors="replace").split("\n%\n")]
    texts = [texts[at] for at in torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))]
    encode = BertTokenizer.from_pretrained(PRETRAINED)
    tokens = encode([text for _, text in texts], max_length=32, padding="max_length", truncation=True)
    rows = zip(texts, tokens.input_ids, tokens.attention_mask, strict=True)
    return [{"labels": topic, "input_ids": ids, "attention_mask": mask} for (topic, _), ids, mask in rows], len(files)


def main(args: argparse.Namespace, folder: str) -> None:
    samples, topics = fortunes()
    transformers.set_seed(args.seed)
    model = BertForSequenceClassification.from_pretrained(PRETRAINED, num_labels=topics)
    model.bert.embeddings.requires_grad_(args.embeddings)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=args.steps,
        learning_rate=args.lr,
        warmup_steps=args.steps // 20,
        logging_steps=10,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        seed=args.seed,
        ddp_find_unused_parameters=False,
        average_tokens_across_devices=False,  # With it, stock Trainer multiplies this model's loss by the workers.
    )
    straggler = Straggler(args.delay_ms / 1000)
    data = {"train_dataset": samples[HELD_OUT:], "eval_dataset": samples[:HELD_OUT], "callbacks": [straggler]}
    trainer: Any = (
        transformers.Trainer(model, arguments, **data)
        if args.mode == "stock"
        else paceline.transformers.Trainer(model, arguments, **data, consistency=args.mode)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds = time.monotonic() - straggler.began
    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(json.dumps({"seconds": seconds, "loss": loss}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", help="stock, or a consistency of Paceline's")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--delay-ms", type=float, default=0)
    parser.add_argument("--embeddings", action="store_true", help="train those too")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
