"""After nanoGPT's loop: micro-steps by DDP's own flag, a loss scaler, and evaluation on rank 0 alone."""

import math

import torch
import torch.distributed as dist
from torch import nn

TOKENS, WIDTH, HEADS, CONTEXT = 13, 16, 2, 8
BATCH, MICRO_STEPS = 4, 3
STEPS, WARM_UP, PEAK_RATE = 24, 4, 0.02


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.make_call = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, hidden):
        queries, keys, values = self.make_call(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.project(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.tokens.weight = self.head.weight
        nn.init.normal_(self.places.weight, std=0.02)

    def forward(self, tokens, following):
        hidden = self.tokens(tokens) + self.places(torch.arange(CONTEXT, device=tokens.device))
        scores = self.head(self.blocks(hidden))
        return scores, nn.functional.cross_entropy(scores.flatten(0, 1), following.flatten())

    def make_optimizer(self):
        """A larger eps than usual keeps Adam from turning the rounding of tiny gradients into whole steps."""
        matrices = {"params": [p for p in self.parameters() if p.dim() >= 2], "weight_decay": 0.1}
        others = {"params": [p for p in self.parameters() if p.dim() < 2], "weight_decay": 0.0}
        return torch.optim.AdamW([matrices, others], PEAK_RATE, (0.9, 0.95), eps=1e-3, fused=self.head.weight.is_cuda)


def batch(device):
    """Tokens that count upwards in threes, from a start that the global generator picks."""
    text = ((torch.randint(TOKENS, (BATCH, 1)) + 3 * torch.arange(CONTEXT + 1)) % TOKENS).to(device)
    return text[:, :-1], text[:, 1:]


def rate_at(step):
    if step < WARM_UP:
        return PEAK_RATE * (step + 1) / (WARM_UP + 1)
    return PEAK_RATE * (0.55 + 0.45 * math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP)))


@torch.no_grad()
def estimate_loss(model, device):
    model.eval()
    loss = sum(model(*batch(device))[1].item() for _ in range(3)) / 3
    model.train()
    return loss


def main(wrap, device):
    rank = dist.get_rank()
    torch.manual_seed(1337 + rank)
    model = Gpt().to(device)
    scaler = torch.amp.GradScaler(device.type, growth_interval=10)
    optimizer = model.make_optimizer()
    model = wrap(model, optimizer)
    raw_model = model.module

    losses, upcoming = [], batch(device)
    for step in range(STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step)
        if rank == 0 and step % 8 == 0:
            losses.append(estimate_loss(model, device))
            torch.save({"model": raw_model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
        for micro_step in range(MICRO_STEPS):
            model.require_backward_grad_sync = micro_step == MICRO_STEPS - 1
            _, loss = model(*upcoming)
            upcoming = batch(device)
            scaler.scale(loss / MICRO_STEPS).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
    return raw_model, losses
