"""Fine-tunes a pretrained language model on a text file. It needs the package transformers.

    torchrun --nproc-per-node 2 fine_tune.py /usr/share/common-licenses/GPL-3 --consistency ssp

It saves as it goes, and resumes if it is run again. Fast and slow workers share one schedule, and end together.
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import paceline.torch

BATCH = 2
LENGTH = 64
EVALUATIONS = 4


def main(arguments: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = " ".join(arguments.text.read_text(encoding="utf-8-sig").split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 20 * LENGTH:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, and at least {20 * LENGTH} are needed")
    pieces = tokens.unfold(0, LENGTH, LENGTH)
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))  # The same on every worker.
    held_out, pieces = pieces[order[:8]], pieces[order[8:]]

    network = AutoModelForCausalLM.from_pretrained(arguments.model)
    if torch.cuda.is_available():
        network.to(f"cuda:{int(os.environ.get('LOCAL_RANK', 0))}")
    optimizer = torch.optim.AdamW(network.parameters())
    model, optimizer = paceline.torch.prepare(network, optimizer, arguments.consistency)
    job = model.job
    job.resume(arguments.out / "job.ckpt")
    torch.manual_seed(job.samples + job.rank)

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(network.device)
        loss: torch.Tensor = model(input_ids=batch, labels=batch).loss
        return loss

    def evaluate() -> None:
        model.eval()
        job.sync()
        share = held_out[job.place :: job.workers]
        with torch.no_grad():
            loss = job.report(loss_on(share) if len(share) else 0, weight=len(share))
        if job.rank == 0:
            print(f"{job.samples} samples: held-out loss {loss:.3f}", flush=True)

    evaluate()
    interval = max(arguments.samples // EVALUATIONS, 1)
    while job.samples < arguments.samples:
        model.train()
        until = min((job.samples // interval + 1) * interval, arguments.samples)
        while job.samples < until:
            optimizer.param_groups[0]["lr"] = arguments.lr * (1 - job.samples / arguments.samples)
            optimizer.zero_grad()
            loss_on(pieces[torch.randint(len(pieces), (BATCH,))]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        evaluate()
        job.save(arguments.out / "job.ckpt")
    if job.rank == 0:
        network.save_pretrained(arguments.out)
        tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on Hugging Face, or a folder")
    parser.add_argument("--consistency", default="bsp")
    parser.add_argument("--samples", type=int, default=200, help=f"pieces of {LENGTH} tokens, for all workers together")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/fine-tuned"))
    main(parser.parse_args())
