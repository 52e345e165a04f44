"""After PyTorch's word language model example: an LSTM with tied weights, which is updated with no optimizer."""

import torch
import torch.distributed as dist
from torch import nn

WORDS, WIDTH, LAYERS = 11, 16, 2
COLUMNS, WINDOW = 8, 6


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.dropout = nn.Dropout(0.05)
        self.rnn = nn.LSTM(WIDTH, WIDTH, LAYERS)
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight

    def first_state(self):
        return tuple(self.head.weight.new_zeros(LAYERS, COLUMNS, WIDTH) for _ in "hc")

    def forward(self, words, state):
        features, state = self.rnn(self.dropout(self.embedding(words)), state)
        return self.head(self.dropout(features)).flatten(0, 1).log_softmax(1), state


def corpus(seed, rows, device):
    """Each column counts upwards, and now and then skips a word."""
    generator = torch.Generator().manual_seed(seed)
    strides = 1 + (torch.rand(rows, COLUMNS, generator=generator) < 0.05)
    return ((strides.cumsum(0) + torch.randint(WORDS, (COLUMNS,), generator=generator)) % WORDS).to(device)


def windows(text):
    for start in range(0, len(text) - 1, WINDOW):
        piece = text[start : start + WINDOW + 1]  # The last one is shorter.
        yield piece[:-1], piece[1:].flatten()


def evaluate(model, text):
    model.eval()
    state, total = model.module.first_state(), 0
    with torch.no_grad():
        for words, following in windows(text):
            scores, state = model(words, state)
            total += len(words) * nn.functional.nll_loss(scores, following).item()
    return total / (len(text) - 1)


def train(model, text, rate):
    model.train()
    state = model.module.first_state()
    for words, following in windows(text):
        model.zero_grad()
        scores, state = model(words, tuple(part.detach() for part in state))
        nn.functional.nll_loss(scores, following).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-rate)


def main(wrap, device):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    text, held_out = corpus(rank, 70, device), corpus(100, 20, device)
    model = wrap(LanguageModel().to(device))
    rate, losses = 1.0, [evaluate(model, held_out)]
    for _ in range(3):
        train(model, text, rate)
        loss = evaluate(model, held_out)
        if loss < min(losses):
            torch.save(model, f"model-{rank}.pt")
        else:
            rate /= 4
        losses.append(loss)

    best = torch.load(f"model-{rank}.pt", weights_only=False)
    best.module.rnn.flatten_parameters()
    return model.module, [*losses, evaluate(best, held_out)]
