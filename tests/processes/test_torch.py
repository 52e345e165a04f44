"""A saved resnet20 in PyTorch. `make test-torch` runs this; PACELINE_RUN may name a finished run to use."""

import copy
import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from rig import BUILD, PACELINE, SOURCE, ProcessTest
from safetensors import safe_open
from torch import nn
from training import summary_of

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH = 2


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        narrowing = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*narrowing if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(before, width), Block(width, width), Block(width, width))
            for before, width in ((16, 16), (16, 32), (32, 64))
        )
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu()))).mean((2, 3)))


def read_test_set(name, header_bytes):
    return torch.tensor(
        np.frombuffer(gzip.decompress((DATA / f"t10k-{name}-ubyte.gz").read_bytes())[header_bytes:], "u1")
    )


def compare_passes(model, images, labels):
    """Returns the largest difference in the logits, and the largest relative error in a parameter's gradient."""
    statistics = [buffer for name, buffer in model.named_buffers() if "running" in name]
    given = b"".join(
        array.detach().numpy().tobytes() for array in (*model.parameters(), *statistics, images, labels.int())
    )
    output = subprocess.run(
        [BUILD / "tests/passes", "resnet20", str(BATCH)], input=given, capture_output=True, check=True
    )
    sizes = [BATCH * 10, *(parameter.numel() for parameter in model.parameters())]
    logits, *gradients = torch.tensor(np.frombuffer(output.stdout, "f4")).split(sizes)

    exact = copy.deepcopy(model).double()
    difference = (logits - exact.eval()(images.double()).flatten()).abs().max()
    nn.functional.cross_entropy(exact.train()(images.double()), labels).backward()
    pairs = zip(gradients, exact.parameters(), strict=True)
    errors = torch.stack([(ours - theirs.grad.flatten()).norm() / theirs.grad.norm() for ours, theirs in pairs])
    return difference.item(), errors.max().item()


class TestInPyTorch(ProcessTest):
    def finished_run(self):
        if given := os.environ.get("PACELINE_RUN"):
            return SOURCE / given
        job = SOURCE / "conf/fashion-resnet20.toml"
        self.finish(self.start(PACELINE, "train", job, "--set", "train.epochs=0.4", "--out", "run"))
        return self.scratch / "run"

    def test_the_saved_model_gives_the_same_logits_gradients_and_score(self):
        out = self.finished_run()
        model = ResNet20()
        with safe_open(out / "model.safetensors", "pt") as file:
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
            mean, deviation = (float(file.metadata()[name]) for name in ("input_mean", "input_std"))
        images = (read_test_set("images-idx3", 16).reshape(-1, 1, 28, 28) / 255 - mean) / deviation
        labels = read_test_set("labels-idx1", 8).long()
        with torch.no_grad():
            logits = torch.cat([model.eval()(part) for part in images.split(500)])
        summary = summary_of(out)
        assert nn.functional.cross_entropy(logits, labels).item() == pytest.approx(summary["test_loss"], abs=1e-5)
        assert (logits.argmax(1) == labels).double().mean().item() == pytest.approx(
            summary["test_accuracy"], abs=1.5e-4
        )

        batches = list(zip(images.split(BATCH), labels.split(BATCH), strict=True))[:21]
        differences, errors = torch.tensor([compare_passes(model, *batch) for batch in batches]).T
        print(f"logits differ by at most {differences.max():.1e}, and gradients by a median of {errors.median():.1e}")
        assert differences.max() < 1e-4
        assert errors.median() < 1e-4  # In a few batches rounding tips a ReLU, which costs about 1e-2.
