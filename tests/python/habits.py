"""Habits of people who use DistributedDataParallel, and training scripts that are drawn from them by seed.

A habit is a subclass of `Script`, and a drawn script inherits from a few habits. A habit can override a part of the
loop, and can define any of these events, which are called for every habit that has them:

    build, before_wrapping, after_wrapping, before_step, after_backward, after_step, after_training

Every habit must have a well-defined result under DDP, and keep the ranks' shared weights equal. Where two cannot do so
together, one `excludes` a word among the other's `traits`.
"""

import contextlib
import copy
import dataclasses
import functools
import io
import math
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

STEPS = 8
INPUTS, WIDTH, OUTPUTS = 7, 9, 5
DRAWS_PER_DEAL = 48  # Each run of this many seeds, from 0, has every habit.
STALE_MODES = ["ssp", "dssp", "asp", "switch", "local-sgd"]

# Adaptive optimizers divide by the gradient's size. With a tiny eps they would turn rounding into whole steps.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1}),
    "momentum": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.8, "nesterov": True, "foreach": True}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "eps": 1e-2, "amsgrad": True}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}),
    "fused-adamw": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-2, "fused": True}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.003, "eps": 1e-2}),
}


class Recurrent(nn.GRU):
    def forward(self, hidden):
        return super().forward(hidden.unflatten(1, (3, 3)))[0].flatten(1)


MODELS = {
    "mlp": lambda: nn.Linear(WIDTH, WIDTH),
    "wide": lambda: nn.Sequential(nn.Linear(WIDTH, 401), nn.Tanh(), nn.Linear(401, WIDTH)),  # On several shards.
    "layer-norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (3, 3)), nn.Conv1d(3, 3, 3, padding=1), nn.Flatten()),
    "recurrent": lambda: Recurrent(3, 3, batch_first=True),
}


@dataclasses.dataclass
class Prediction:
    values: torch.Tensor


class Opaque:
    def __init__(self, values):
        self.values = values


class Net(nn.Module):
    """Small and smooth, so that rounding is not amplified. Habits add their layers to `extras`."""

    def __init__(self, middle):
        super().__init__()
        self.first = nn.Linear(INPUTS, WIDTH)
        self.middle = middle
        self.extras = nn.Sequential()
        self.last = nn.Linear(WIDTH, OUTPUTS)
        self.temperature = 1.0
        self.reentrant = None
        self.pack = None

    def forward(self, inputs):
        hidden = self.first(inputs).tanh()
        if self.reentrant is None:
            hidden = self.middle(hidden)
        else:
            hidden = checkpoint(self.middle, hidden, use_reentrant=self.reentrant)
        values = self.last(self.extras(hidden.tanh())) / self.temperature
        return self.pack(values=values) if self.pack else values


def noise(seed, *shape):
    generator = torch.Generator(device="cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def mean_over_ranks(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def gradients(module):
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@contextlib.contextmanager
def evaluating(model):
    model.eval()
    yield
    model.train()


class Script:
    """The usual loop. `wrap(module, optimizer, **flags)` is all that differs between the runs that are compared."""

    traits = ""
    excludes = ""
    refusal = None  # If prepare() may refuse the habit: words that its InputError must have.

    def __init__(self, draw, wrap):
        self.draw, self.wrap = draw, wrap
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.step = 0
        self.flags = {}
        self.own = set()  # The names of the parameters and buffers that are each rank's own.
        self.observed = {}

    def run(self):
        torch.manual_seed(self.draw.seed * 10 + self.rank)  # It is for the wrapper to make the ranks start alike.
        self.net = Net(MODELS[self.draw.model]())
        self.fire("build")
        self.set_up()
        self.fire("after_wrapping")
        self.train(range(STEPS))
        self.fire("after_training")
        self.observe("weights", dict(self.net.named_parameters()))
        # Under DDP, the other ranks' buffers are about to be overwritten.
        everyones = self.rank == 0 or not self.flags.get("broadcast_buffers", True)
        self.observe("buffers", {name: b for name, b in self.net.named_buffers() if everyones or name in self.own})

    def fire(self, event):
        for habit in self.draw.habits:
            if hasattr(habit, event):
                getattr(habit, event)(self)

    def observe(self, name, value):
        """Keeps a copy of a number or of tensors, which must be the same under both wrappers."""
        if isinstance(value, (list, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.observe(f"{name}[{key}]", item)
        else:
            copied = torch.as_tensor(value).detach().to("cpu", torch.float64, copy=True)
            self.observed.setdefault(f"{name} at step {self.step}", []).append(copied)

    @property
    def is_time(self):
        """For what a script does once."""
        return self.step == self.draw.special_step

    def set_up(self):
        self.optimizer = self.make_optimizer(self.trained())
        self.fire("before_wrapping")
        self.model = self.wrap(self.net, self.optimizer, **self.flags)

    def trained(self):
        return self.net.parameters()

    def make_optimizer(self, parameters):
        kind, settings = OPTIMIZERS[self.draw.optimizer]
        return kind(parameters, **settings)

    def train(self, steps):
        for step in steps:
            self.step = step
            self.fire("before_step")
            self.train_step()
            self.fire("after_step")

    def train_step(self):
        self.find_gradients()
        self.update()

    def find_gradients(self):
        self.zero_grad()
        self.accumulate()
        self.fire("after_backward")

    def zero_grad(self):
        self.optimizer.zero_grad()

    def accumulate(self):
        self.backward(self.loss())

    def backward(self, loss):
        loss.backward()

    def update(self):
        self.optimizer.step()

    def batch(self, part=0):
        inputs = noise(self.draw.seed * 10_000 + self.step * 100 + part * 10 + self.rank, 12, INPUTS)
        return inputs, inputs[:, :OUTPUTS].sin()

    def predict(self, model, inputs):
        return model(inputs)

    def error(self, model, part=0):
        inputs, targets = self.batch(part)
        return mse_loss(self.predict(model, inputs), targets)

    def loss(self, part=0):
        return self.error(self.model, part)

    def validate(self, name, model):
        with evaluating(model):
            self.observe(name, [self.error(model, part) for part in (8, 9)])


# Traits that a script can have only once, since each replaces one part of it.
SINGLE = {"accumulate", "buffers", "loop", "output", "recomputes", "set-up", "train-step", "trained", "update", "zero"}

# The other traits:
#   autocast       it computes in bf16
#   bucket-view    `.grad` is DDP's own memory
#   by-name        it needs the parameters to keep their names
#   collectives    it communicates within the loop, so no rank may have left the loop
#   copies         the model is copied or pickled
#   extra-passes   the wrapper is called more often than backward()
#   forks          a child process reads the weights
#   functional     it calls torch.autograd.grad()
#   global-norm    the shared weights depend on the gradients of all parameters
#   keeps-grad     `.grad` is zeroed in place
#   new-optimizer  the optimizer is replaced, or its groups are
#   no-sync        some backward() is not averaged
#   own            a parameter is each rank's own
#   reloads        the optimizer's state is replaced
#   rewraps        the wrapper is replaced
#   scaled         `.grad` is scaled, and can be infinite
#   side-backward  backward() runs through `model.module`
#   unused         DDP searches for unused parameters


# What the model is made of.


class TiedWeights(Script):
    def build(self):
        one, other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        other.weight = one.weight
        self.net.extras.extend([one, nn.Tanh(), other])


class Dropout(Script):
    """The wrapper must draw no random numbers."""

    def build(self):
        self.net.extras.append(nn.Dropout(0.2))


class WeightNorm(Script):
    excludes = "copies"

    def build(self):
        self.net.extras.append(parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))


class SpectralNorm(Script):
    traits, excludes = "buffers", "copies"

    def build(self):
        self.net.extras.append(parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))


class BatchNorm(Script):
    traits = "buffers"

    def build(self):
        self.net.extras.append(nn.BatchNorm1d(WIDTH, eps=0.1))


class BatchNormOfEachRank(Script):
    traits = "buffers"

    def build(self):
        self.net.extras.append(nn.BatchNorm1d(WIDTH, eps=0.1))
        self.flags["broadcast_buffers"] = False


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, hidden):
        if self.training:
            self.mean.lerp_(hidden.detach().mean(0).to(self.mean.dtype), 0.3)
        return hidden - self.mean


class BufferThatTrainingReads(Script):
    traits = "buffers"

    def build(self):
        self.net.extras.append(Centre())


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(WIDTH))

    def forward(self, hidden):
        return hidden + self.offset.clone()


class BufferUpdatedAfterEachStep(Script):
    """DDP's second pass in a row without gradients would share nothing."""

    traits, excludes = "buffers", "extra-passes"

    def build(self):
        self.net.extras.append(Offset())

    def after_step(self):
        self.net.extras.apply(lambda part: isinstance(part, Offset) and part.offset.add_(self.batch()[0].mean()))


class BufferSetOnRankZero(Script):
    traits, excludes = "buffers", "extra-passes"

    def build(self):
        self.net.extras.append(Offset())

    def after_wrapping(self):
        self.net.extras.apply(lambda part: isinstance(part, Offset) and part.offset.fill_(self.rank == 0))


class IgnoredBuffer(Script):
    traits = "buffers"

    def build(self):
        self.own.add(f"extras.{len(self.net.extras)}.mean")
        self.net.extras.append(Centre())
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.net, list(self.own))


class IgnoredParameter(Script):
    traits, excludes = "own", "global-norm"

    def build(self):
        self.own.add("last.bias")
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.net, list(self.own))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def forward(self, hidden):
        if len(hidden) > len(self.table):
            self.table = torch.arange(len(hidden) + 4 * dist.get_rank()).cos() / 10
        return hidden + self.table[: len(hidden), None]


class CacheThatGrowsOnEachRank(Script):
    traits = "buffers"

    def build(self):
        self.net.extras.append(Positions())
        self.flags["broadcast_buffers"] = False


class FrozenLayer(Script):
    def build(self):
        self.net.extras.append(nn.Linear(WIDTH, WIDTH).requires_grad_(False))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.sometimes, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.is_taken = False

    def forward(self, hidden):
        return hidden + self.sometimes(hidden) if self.is_taken else hidden


class BranchThatSomeRanksTake(Script):
    traits, excludes = "unused", "side-backward"

    def build(self):
        self.branches = Branches()
        self.net.extras.append(self.branches)
        self.flags["find_unused_parameters"] = True

    def before_step(self):
        self.branches.is_taken = self.step % 4 == self.rank


class ActivationCheckpoint(Script):
    traits = "recomputes"

    def build(self):
        self.net.reentrant = False


class ReentrantCheckpoint(Script):
    traits, excludes = "recomputes", "unused functional extra-passes"

    def build(self):
        self.net.reentrant = True


class DictOutput(Script):
    traits = "output"

    def build(self):
        self.net.pack = dict

    def predict(self, model, inputs):
        return model(inputs=inputs)["values"]


class DataclassOutput(Script):
    traits = "output"

    def build(self):
        self.net.pack = Prediction

    def predict(self, model, inputs):
        return model(inputs).values


class CustomOutput(Script):
    traits, excludes = "output", "unused"

    def build(self):
        self.net.pack = Opaque

    def predict(self, model, inputs):
        return model(inputs).values


class Float64(Script):
    traits, excludes = "output", "autocast"
    refusal = "float64"

    def build(self):
        self.net.double()

    def predict(self, model, inputs):
        return model(inputs.double()).float()


# DDP's flags.


class DeviceIds(Script):
    def build(self):
        index = self.net.first.weight.device.index
        self.flags |= {"device_ids": None if index is None else [index], "output_device": index}


class FindUnusedParameters(Script):
    traits = "unused"

    def build(self):
        self.flags["find_unused_parameters"] = True


class StaticGraph(Script):
    excludes = "unused no-sync extra-passes side-backward functional loop output"

    def build(self):
        self.flags["static_graph"] = True


class GradientAsBucketView(Script):
    traits = "keeps-grad bucket-view"

    def build(self):
        self.flags["gradient_as_bucket_view"] = True


class SmallBuckets(Script):
    def build(self):
        self.flags["bucket_cap_mb"] = 0.0002


class CommunicationHook(Script):
    excludes = "loop"

    def after_wrapping(self):
        self.model.register_comm_hook(None, allreduce_hook)


# How gradients are cleared and taken.


class ZeroInPlace(Script):
    traits = "zero keeps-grad"

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=False)


class ZeroThroughTheWrapper(Script):
    traits = "zero"

    def zero_grad(self):
        self.model.zero_grad()


class ZeroByHand(Script):
    traits = "zero"

    def zero_grad(self):
        for parameter in self.model.parameters():
            parameter.grad = None


class DecayInsteadOfZero(Script):
    traits, excludes = "zero keeps-grad", "side-backward"

    def zero_grad(self):
        for gradient in gradients(self.model):
            gradient.mul_(0.5)


class ZeroBetweenForwardAndBackward(Script):
    traits = "accumulate"

    def accumulate(self):
        loss = self.loss()
        self.zero_grad()
        self.backward(loss)


class AccumulateWithNoSync(Script):
    traits = "accumulate no-sync"

    def accumulate(self):
        with self.model.no_sync():
            self.backward(self.loss(1) / 3)
            self.backward(self.loss(2) / 3)
        self.backward(self.loss() / 3)


class AccumulateWithTheSyncFlag(Script):
    traits = "accumulate no-sync"

    def accumulate(self):
        for part in range(3):
            self.model.require_backward_grad_sync = part == 2
            self.backward(self.loss(part) / 3)


class AccumulateAndSyncEachTime(Script):
    traits = "accumulate"

    def accumulate(self):
        for part in range(2):
            self.backward(self.loss(part) / 2)


class ReadLocalGradients(Script):
    """As an estimate of the gradient's noise does."""

    traits, excludes = "accumulate no-sync", "scaled"

    def accumulate(self):
        with self.model.no_sync():
            self.backward(self.loss(1) / 2)
        self.observe("local gradient", self.net.last.weight.grad)
        self.backward(self.loss() / 2)


class TwoForwardsOneBackward(Script):
    traits, excludes = "accumulate extra-passes", "unused"

    def accumulate(self):
        self.backward((self.loss() + self.loss(1)) / 2)


class GradientPenalty(Script):
    traits, excludes = "accumulate functional", "unused"

    def accumulate(self):
        inputs, targets = self.batch()
        values = self.predict(self.model, inputs.requires_grad_())
        (slope,) = torch.autograd.grad(values.sum(), inputs, create_graph=True)
        self.backward(mse_loss(values, targets) + 0.1 * slope.square().mean())


class AdversarialInputs(Script):
    traits, excludes = "accumulate functional", "buffers"

    def accumulate(self):
        inputs, targets = self.batch()
        with evaluating(self.model):
            error = mse_loss(self.predict(self.model.module, inputs.requires_grad_()), targets)
        (slope,) = torch.autograd.grad(error, inputs)
        self.backward(mse_loss(self.predict(self.model, (inputs + slope).detach()), targets))


class AverageGradientsByHand(Script):
    """No backward() runs at all."""

    traits, excludes = "accumulate functional collectives", "unused scaled buffers keeps-grad extra-passes"

    def accumulate(self):
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        local = torch.autograd.grad(self.error(self.model.module), parameters)
        for parameter, gradient in zip(parameters, local, strict=True):
            parameter.grad = mean_over_ranks(gradient)


class AbandonABackward(Script):
    traits = "accumulate"

    def accumulate(self):
        if self.is_time:
            self.backward(self.loss(1))
            self.optimizer.zero_grad()
        self.backward(self.loss())


class AbandonAnAccumulation(Script):
    traits = "accumulate no-sync"

    def accumulate(self):
        if self.is_time:
            with self.model.no_sync():
                self.backward(self.loss(1))
            self.model.zero_grad()
        self.backward(self.loss())


class AbandonAForward(Script):
    traits, excludes = "extra-passes", "no-sync"  # After this pass, DDP would average even under no_sync().

    def before_step(self):
        if self.is_time:
            self.observe("abandoned loss", self.error(self.model, 3))


class PenaltyOnWeights(Script):
    def loss(self, part=0):
        return super().loss(part) + 0.01 * self.model.module.last.weight.square().sum()


class ZeroLossOnOneRank(Script):
    """The usual way to skip a bad batch without leaving the others waiting."""

    def loss(self, part=0):
        return super().loss(part) * (0 if self.is_time and self.rank == self.size - 1 else 1)


class UnequalBatches(Script):
    def batch(self, part=0):
        return [tensor[: 12 - 2 * ((self.rank + self.step) % 3)] for tensor in super().batch(part)]


class Autocast(Script):
    """In the first step alone. Later, weights that differ in their last bit could round to different bf16 values."""

    traits, excludes = "autocast", "train-step"

    def loss(self, part=0):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled=self.step == 0):
            return super().loss(part)


class ScalerWithAnOverflow(Script):
    traits, excludes = "update scaled", "train-step new-optimizer keeps-grad trained"

    def before_wrapping(self):
        self.scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=256, growth_interval=3)

    def backward(self, loss):
        overflows = self.is_time and self.rank == self.size - 1
        super().backward(self.scaler.scale(loss * (math.inf if overflows else 1)))

    def after_backward(self):
        self.scaler.unscale_(self.optimizer)

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.observe("scale", self.scaler.get_scale())


class Closure(Script):
    traits, excludes = "train-step", "update"

    def train_step(self):
        self.optimizer.step(self.find_gradients)


class SharpnessAware(Script):
    traits, excludes = "train-step global-norm", "update"

    def train_step(self):
        self.find_gradients()
        norm = nn.utils.get_total_norm(gradients(self.model))
        shifts = {p: 0.05 * p.grad / (norm + 0.1) for p in self.model.parameters() if p.grad is not None}
        with torch.no_grad():
            for parameter, shift in shifts.items():
                parameter.add_(shift)
        self.find_gradients()
        with torch.no_grad():
            for parameter, shift in shifts.items():
                parameter.sub_(shift)
        self.update()


class SharpnessAwareOnEachRank(Script):
    """Each rank climbs along its own gradient, so their weights differ during the backward() that is averaged."""

    traits, excludes = "train-step no-sync", "update"

    def train_step(self):
        self.model.zero_grad()
        with self.model.no_sync():
            self.error(self.model).backward()
        before = {p: p.data.clone() for p in self.model.parameters() if p.grad is not None}
        for parameter in before:
            parameter.data.add_(parameter.grad, alpha=0.1)
        self.find_gradients()
        for parameter, value in before.items():
            parameter.data = value
        self.update()


class SaliencyOnRankZero(Script):
    traits = "side-backward"

    def after_step(self):
        if self.rank == 0 and self.step % 3 == 1:
            inputs = self.batch(4)[0].requires_grad_()
            with evaluating(self.model):
                self.predict(self.model.module, inputs).mean().backward()
            self.observe("saliency", inputs.grad)
            self.model.zero_grad()


class FisherInformationOnEachRank(Script):
    traits, excludes = "side-backward", "buffers"

    def after_step(self):
        if self.is_time:
            for part in range(self.rank + 1):
                self.model.zero_grad()
                self.error(self.model.module, part).backward()
                self.observe("Fisher information", [gradient.square() for gradient in gradients(self.model)])
            self.model.zero_grad()


class ParameterGradientsOnRankZero(Script):
    traits = "functional"

    def after_step(self):
        if self.rank == 0 and self.is_time:
            with evaluating(self.model):
                error = self.error(self.model.module, 4)
            self.observe("probe", list(torch.autograd.grad(error, list(self.net.last.parameters()))))


# What is done with gradients.


class LogGradients(Script):
    excludes = "scaled"

    def after_backward(self):
        if self.rank == 0:
            self.observe("gradients", gradients(self.model))


class ReadGradientsAfterTheStep(Script):
    excludes = "scaled side-backward"

    def after_step(self):
        self.observe("gradients after the step", gradients(self.model))


class KeepGradientsWithoutCloning(Script):
    excludes = "scaled keeps-grad"

    def after_wrapping(self):
        self.kept_gradients = []

    def after_backward(self):
        self.kept_gradients.append(self.net.last.weight.grad)

    def after_training(self):
        self.observe("kept gradients", self.kept_gradients)


class ClipNorm(Script):
    traits = "global-norm"

    def after_backward(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)
        self.observe("norm", norm if norm.isfinite() else -1)


class ClipValue(Script):
    def after_backward(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 0.02)


class AddGradientNoise(Script):
    def after_backward(self):
        for gradient in gradients(self.model):
            gradient.add_(noise(self.step, *gradient.shape), alpha=0.01)


class AssignGradients(Script):
    excludes = "bucket-view"  # DDP's own view of its bucket would be replaced.

    def after_backward(self):
        last = self.model.module.last
        last.weight.grad = last.weight.grad - last.weight.grad.mean(1, keepdim=True)
        last.bias.grad.data = last.bias.grad.data / 2


class DropGradientsAtFirst(Script):
    def after_backward(self):
        if self.step <= self.draw.special_step:
            for parameter in self.model.module.middle.parameters():
                parameter.grad = None


# Hooks.


class ParameterHookBeforeWrapping(Script):
    """It is not linear, so it matters that it sees the rank's own gradient."""

    excludes = "scaled"

    def before_wrapping(self):
        self.net.last.weight.register_hook(lambda gradient: (20 * gradient).tanh() / 20)


class ParameterHookAfterWrapping(Script):
    excludes = "scaled"

    def after_wrapping(self):
        self.model.module.last.bias.register_hook(lambda gradient: (20 * gradient).tanh() / 20)


class HookAfterAccumulation(Script):
    """DDP takes the gradient after such a hook has edited it."""

    excludes = "scaled"

    def after_wrapping(self):
        def squash(parameter):
            parameter.grad.mul_(10).tanh_().div_(10)

        self.model.module.last.weight.register_post_accumulate_grad_hook(squash)


class LossOnHookedFeatures(Script):
    excludes = "recomputes"

    def loss(self, part=0):
        features = []
        with self.net.middle.register_forward_hook(lambda _, __, output: features.append(output)):
            return super().loss(part) + 0.1 * features[0].square().mean()


class ModuleBackwardHook(Script):
    excludes = "copies"

    def after_wrapping(self):
        self.model.module.last.register_full_backward_hook(lambda _, incoming, __: (incoming[0] / 2,))


class HookOnTheWrapper(Script):
    excludes = "copies output"

    def after_wrapping(self):
        self.model.register_forward_hook(lambda _, __, output: output * 1.5)


class HookOnTheOptimizer(Script):
    excludes = "set-up"

    def after_wrapping(self):
        self.optimizer.register_step_post_hook(lambda *_: self.net.last.weight.data.mul_(0.98))


# Optimizers and schedules.


class SchedulerBeforeWrapping(Script):
    excludes = "new-optimizer"

    def before_wrapping(self):
        self.cosine = lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS + 2)

    def after_step(self):
        self.cosine.step()


class SchedulerAfterWrapping(Script):
    excludes = "new-optimizer"

    def after_wrapping(self):
        self.stairs = lr_scheduler.StepLR(self.optimizer, 3, 0.5)

    def after_step(self):
        self.stairs.step()
        self.observe("rate", self.stairs.get_last_lr())


class WarmUpByHand(Script):
    def before_step(self):
        for group in self.optimizer.param_groups:
            group["lr"] = self.optimizer.defaults["lr"] * min(1, self.step / 4)


class OptimizerAfterWrapping(Script):
    traits = "set-up"

    def set_up(self):
        self.model = self.wrap(self.net, None, **self.flags)
        self.optimizer = self.make_optimizer(self.trained())
        self.fire("before_wrapping")


class UpdateByHand(Script):
    """The wrapper is given no optimizer, and none ever steps."""

    traits = "set-up update"

    def set_up(self):
        self.optimizer = self.make_optimizer(self.trained())  # For other habits to clear the gradients with.
        self.fire("before_wrapping")
        self.model = self.wrap(self.net, None, **self.flags)

    def update(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.data.add_(parameter.grad, alpha=-0.1)


class NewOptimizer(Script):
    traits = "new-optimizer"

    def after_step(self):
        if self.is_time:
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, eps=1e-2)


class TwoOptimizers(Script):
    traits, excludes = "trained update", "new-optimizer"

    def trained(self):
        return [parameter for name, parameter in self.net.named_parameters() if not name.startswith("last.")]

    def after_wrapping(self):
        self.head_optimizer = torch.optim.Adagrad(self.model.module.last.parameters(), 0.03, eps=1e-1)

    def update(self):
        self.optimizer.step()
        self.head_optimizer.step()
        self.head_optimizer.zero_grad()


class AddParamGroup(Script):
    traits, excludes = "trained new-optimizer", "new-optimizer"

    def trained(self):
        return [parameter for name, parameter in self.net.named_parameters() if not name.startswith("last.")]

    def after_step(self):
        if self.is_time:
            self.optimizer.add_param_group({"params": self.model.module.last.parameters(), "lr": 0.02})


class GroupsWithoutDecay(Script):
    traits = "trained"

    def trained(self):
        matrices = [parameter for parameter in self.net.parameters() if parameter.dim() > 1]
        others = [parameter for parameter in self.net.parameters() if parameter.dim() <= 1]
        return [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]


def names_outside_norms(module):
    inner = [(name, child) for name, child in module.named_children() if not isinstance(child, nn.LayerNorm)]
    return [f"{name}.{each}" for name, child in inner for each in names_outside_norms(child)] + list(module._parameters)


class DecayChosenByWalkingTheWrapper(Script):
    traits, excludes = "set-up trained new-optimizer", "rewraps"

    def set_up(self):
        self.optimizer = self.make_optimizer(self.net.parameters())
        self.fire("before_wrapping")
        self.model = self.wrap(self.net, None, **self.flags)
        names, every = names_outside_norms(self.model), list(self.model.named_parameters())
        decayed, rest = ([each for name, each in every if (name in names) == kind] for kind in (True, False))
        self.optimizer = self.make_optimizer([{"params": decayed, "weight_decay": 0.3}, {"params": rest}])


class KeepTheGroupsFromBeforeWrapping(Script):
    excludes = "new-optimizer reloads"

    def before_wrapping(self):
        self.groups = list(self.optimizer.param_groups)

    def after_backward(self):
        for group in self.groups:
            group["lr"] *= 0.9


class ObjectInAGroup(Script):
    excludes = "reloads"

    def before_wrapping(self):
        self.optimizer.param_groups[0]["milestones"] = Opaque([3, 5])


class ParameterOutsideTheModel(Script):
    """A learnt weight of the loss. The script averages its gradient."""

    traits, excludes = "trained collectives", "functional new-optimizer"
    refusal = "that is not the model's"

    def trained(self):
        self.log_variance = nn.Parameter(torch.zeros(()))
        return [*self.net.parameters(), self.log_variance]

    def loss(self, part=0):
        return super().loss(part) * (-self.log_variance).exp() + self.log_variance / 2

    def after_backward(self):
        self.log_variance.grad = mean_over_ranks(self.log_variance.grad)

    def after_step(self):
        self.observe("log variance", self.log_variance)
        self.log_variance.grad = None


class ReloadTheOptimizer(Script):
    traits = "reloads"

    def after_step(self):
        if self.is_time:
            self.optimizer.load_state_dict(reloaded(self.optimizer.state_dict()))


class ResetTheOptimizer(Script):
    traits = "reloads"

    def after_step(self):
        if self.is_time:
            self.optimizer.state.clear()


class ShardedOptimizer(Script):
    traits, excludes = "collectives", "reloads trained scaled global-norm own"

    def make_optimizer(self, parameters):
        kind, settings = OPTIMIZERS[self.draw.optimizer]
        return ZeroRedundancyOptimizer(list(parameters), kind, **settings)


class SkipSomeSteps(Script):
    traits = "update"

    def update(self):
        if self.step % 3 != 1:
            self.optimizer.step()


# Changes to the weights.


class ClampWeights(Script):
    def after_step(self):
        for parameter in self.model.parameters():
            parameter.data.clamp_(-0.3, 0.3)


class NormaliseBeforeEachStep(Script):
    excludes = "loop"

    def before_step(self):
        with torch.no_grad():
            self.net.last.weight.copy_(nn.functional.normalize(self.net.last.weight))


class MaskWeights(Script):
    def after_step(self):
        with torch.no_grad():
            self.model.module.first.weight.masked_fill_(noise(1, WIDTH, INPUTS) > 0.5, 0)


class PruneWithTorch(Script):
    """It renames a parameter, and adds a buffer."""

    traits, excludes = "buffers", "copies by-name"

    def after_step(self):
        if self.is_time:
            prune.custom_from_mask(self.model.module.first, "bias", noise(2, WIDTH) > 0)


class Reinitialise(Script):
    def after_step(self):
        if self.is_time:
            generator = torch.Generator(torch.get_default_device()).manual_seed(3)
            nn.init.normal_(self.model.module.last.weight, std=0.2, generator=generator)


class InitialiseAfterWrapping(Script):
    def after_wrapping(self):
        def initialise(layer):
            if isinstance(layer, nn.Linear):
                nn.init.constant_(layer.bias, 0.1)

        self.model.apply(initialise)


class AssignData(Script):
    def after_step(self):
        if self.step % 3 == 1:
            for parameter in self.model.parameters():
                parameter.data = parameter.data * 0.9


class VectorToParameters(Script):
    def after_step(self):
        if self.is_time:
            vector = parameters_to_vector(self.model.parameters()).detach()
            vector_to_parameters(vector + 0.01 * noise(4, len(vector)), self.model.parameters())


class Lookahead(Script):
    def after_wrapping(self):
        self.slow = [parameter.detach().clone() for parameter in self.model.parameters()]

    def after_step(self):
        if self.step % 3 == 2:
            for slow, parameter in zip(self.slow, self.model.parameters(), strict=True):
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))


class SwapInAnEmaToValidate(Script):
    traits = "extra-passes"

    def after_wrapping(self):
        self.ema = [parameter.detach().clone() for parameter in self.model.parameters()]

    @torch.no_grad()
    def after_step(self):
        parameters = list(self.model.parameters())
        torch._foreach_lerp_(self.ema, parameters, 0.3)
        if self.step % 3 == 1:
            stored = [parameter.clone() for parameter in parameters]
            torch._foreach_copy_(parameters, self.ema)
            self.validate("loss of the EMA", self.model)
            torch._foreach_copy_(parameters, stored)


class RollBack(Script):
    traits = "by-name"

    def after_step(self):
        if self.step == 0:
            self.best = copy.deepcopy(self.model.state_dict())
        elif self.is_time:
            self.model.load_state_dict(self.best)


class LoadWithTheModulePrefix(Script):
    def after_wrapping(self):
        state = self.net.state_dict()
        self.model.load_state_dict({f"module.{k}": v * 0.8 if v.is_floating_point() else v for k, v in state.items()})


class LoadOnlyTheKeysThatMatch(Script):
    def after_wrapping(self):
        saved = {"module.last.bias": noise(6, OUTPUTS), "module.first.bias": noise(7, 2), "module.head": noise(8, 2)}
        state = self.model.state_dict()
        state.update({key: value for key, value in saved.items() if key in state and state[key].shape == value.shape})
        self.model.load_state_dict(state)


class NoiseOnEachRanksWeights(Script):
    traits = "train-step"

    def train_step(self):
        weight = self.net.last.weight
        clean = weight.detach().clone()
        weight.detach().add_(noise(10 * self.step + self.rank, *weight.shape), alpha=0.05)
        self.find_gradients()
        weight.detach().copy_(clean)
        self.update()


class ShareMemory(Script):
    excludes = "bucket-view forks"

    def after_step(self):
        if self.is_time:
            self.net.share_memory()


class LoadAPartIntoTheModule(Script):
    def after_step(self):
        if self.is_time:
            self.model.module.load_state_dict({"last.weight": noise(5, OUTPUTS, WIDTH) / 4}, strict=False)


class SaveOnRankZeroAndLoadOnAll(Script):
    traits = "collectives"

    def after_step(self):
        if self.is_time:
            file = Path("checkpoint.pt")
            if self.rank == 0:
                torch.save(self.model.state_dict(), file)
            dist.barrier()
            self.model.load_state_dict(torch.load(file, map_location="cpu"))
            dist.barrier()


class BroadcastAnEditOfRankZero(Script):
    traits = "collectives"

    def after_step(self):
        if self.is_time:
            if self.rank == 0:
                self.net.first.weight.data.mul_(0.5)
            dist.broadcast(self.net.first.weight.data, 0)


class FreezeLater(Script):
    traits, excludes = "unused", "side-backward"

    def build(self):
        self.flags["find_unused_parameters"] = True

    def after_step(self):
        if self.is_time:
            self.model.module.first.requires_grad_(False)


class FreezeAtFirst(Script):
    traits, excludes = "unused", "side-backward rewraps copies"

    def build(self):
        self.flags["find_unused_parameters"] = True

    def before_step(self):
        self.model.module.middle.requires_grad_(self.step > self.draw.special_step)


class MoveToTheSameDevice(Script):
    def after_step(self):
        if self.is_time:
            self.model.to(torch.get_default_device())


# Names, attributes and copies.


class EmaByName(Script):
    traits = "by-name"

    def after_wrapping(self):
        self.shadow = {name: value.clone() for name, value in self.model.state_dict().items()}

    def after_step(self):
        for name, parameter in self.model.named_parameters():
            self.shadow[name].lerp_(parameter.detach(), 0.3)

    def after_training(self):
        self.observe("EMA", [self.shadow[name] for name, _ in self.model.named_parameters()])


class FindPartsByName(Script):
    def after_step(self):
        if self.is_time:
            layers = [name for name, layer in self.model.named_modules() if isinstance(layer, nn.Linear)]
            self.observe("layers", [self.model.get_submodule(name).weight for name in (layers[0], layers[-1])])
            self.observe("parameters", [self.model.get_parameter(name) for name, _ in self.model.named_parameters()])


class AnnealAnAttribute(Script):
    def after_step(self):
        self.model.module.temperature *= 0.95


class ApplyToEveryPart(Script):
    def after_step(self):
        self.model.apply(lambda part: hasattr(part, "pack") and part.last.bias.data.add_(0.01))


class UnwrapByType(Script):
    def after_step(self):
        plain = self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        plain.temperature *= 1.05


class AttributesOfTheWrapper(Script):
    excludes = "rewraps"

    def after_wrapping(self):
        self.model.steps_taken = 0

    def after_step(self):
        self.model.steps_taken += 1
        self.observe("attributes", [self.model.steps_taken, self.model.training, self.model.require_backward_grad_sync])
        self.observe("is on the device", self.model.device == self.net.last.weight.device)


class TeacherCopiedFromTheModule(Script):
    traits, excludes = "copies", "buffers"

    def after_wrapping(self):
        self.teacher = copy.deepcopy(self.model.module).requires_grad_(False).eval()

    def loss(self, part=0):
        return super().loss(part) * (1 + self.error(self.teacher, part))

    def after_step(self):
        for theirs, ours in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            theirs.lerp_(ours.detach(), 0.3)


class TrainACopyOnRankZero(Script):
    traits = "copies"

    def after_step(self):
        if self.rank == 0 and self.is_time:
            twin = copy.deepcopy(self.model.module).eval()
            optimizer = torch.optim.SGD(twin.parameters(), 0.1)
            for part in range(2):
                optimizer.zero_grad()
                self.error(twin, part).backward()
                optimizer.step()
            self.observe("copy", list(twin.parameters()))


class CopyTheWrapper(Script):
    traits, excludes = "copies", "loop"

    def after_step(self):
        if self.is_time:
            self.snapshot = copy.deepcopy(self.model)

    def after_training(self):
        self.observe("snapshot", list(self.snapshot.module.parameters()))


class AverageWeightsWithTorch(Script):
    traits = "copies"

    def after_wrapping(self):
        self.averaged = swa_utils.AveragedModel(self.model)

    def after_step(self):
        self.averaged.update_parameters(self.model)

    def after_training(self):
        self.observe("average", list(self.averaged.parameters()))


class PickleTheModule(Script):
    traits = "copies"

    def after_step(self):
        if self.rank == 0 and self.is_time:
            with torch.no_grad():
                self.validate("loss of the unpickled module", reloaded(self.model.module))


class PickleTheWrapper(Script):
    traits = "copies"

    def after_step(self):
        if self.rank == 0 and self.is_time:
            self.observe("unpickled", list(reloaded(self.model).module.parameters()))


# Validation.


class ValidateUnderNoGrad(Script):
    traits = "extra-passes"

    def after_step(self):
        if self.step % 3 == 1:
            with torch.no_grad():
                self.validate("loss under no_grad", self.model)


class ValidateInInferenceMode(Script):
    traits = "extra-passes"

    def after_step(self):
        if self.step % 3 == 2:
            with torch.inference_mode():
                self.validate("loss in inference mode", self.model)


class ValidateWithGradientsOn(Script):
    traits, excludes = "extra-passes", "no-sync"  # After this pass, DDP would average even under no_sync().

    def before_step(self):
        if self.step % 3 == 2:
            self.validate("loss with gradients on", self.model)


class ValidateTheModuleOnRankZero(Script):
    def after_step(self):
        if self.rank == 0 and self.step % 3 == 0:
            self.validate("loss of the module", self.model.module)


class ValidateTheWrapperOnRankZero(Script):
    traits, excludes = "extra-passes", "buffers"

    def after_step(self):
        if self.rank == 0 and self.step % 3 == 0:
            with torch.no_grad():
                self.validate("loss on rank 0", self.model)


# Other processes.


class SnapshotInAForkedChild(Script):
    """The child must keep the weights of that moment while training goes on."""

    traits = "forks"

    def after_step(self):
        if self.is_time:
            weight = self.net.last.weight.detach().cpu()  # On the CPU, this is the parameter's own memory.
            before, (reading, self.go) = weight.tolist(), os.pipe()
            if (child := os.fork()) == 0:
                try:
                    os.close(self.go)
                    os.read(reading, 1)
                    os._exit(int(weight.tolist() != before))
                finally:
                    os._exit(2)
            os.close(reading)
            self.child = child

    def after_training(self):
        os.write(self.go, b".")
        os.close(self.go)
        self.observe("status of the child", os.waitpid(self.child, 0)[1])


class DataLoaderWorkers(Script):
    def train(self, steps):
        super().train(torch.utils.data.DataLoader(steps, None, num_workers=1, multiprocessing_context="fork"))


class AllReduceTheLoss(Script):
    traits = "collectives"

    def loss(self, part=0):
        loss = super().loss(part)
        self.observe("mean loss", mean_over_ranks(loss))
        return loss


class AllReduceDuringBackward(Script):
    traits = "collectives"

    def backward(self, loss):
        total = loss.detach().clone()
        work = dist.all_reduce(total, async_op=True)
        super().backward(loss)
        work.wait()
        self.observe("total loss", total / self.size)


class BarrierBeforeTheUpdate(Script):
    traits = "collectives"

    def after_backward(self):
        dist.barrier()


class StopEarlyWhenRankZeroSays(Script):
    traits = "collectives"

    def train(self, steps):
        for step in steps:
            super().train([step])
            stops = torch.tensor(int(self.rank == 0 and step == STEPS - 3))
            dist.broadcast(stops, 0)
            if stops:
                break


# Ranks that are out of step, second models, and second phases.


def uneven(script, steps):
    """Every rank has the special step. Which one has the most depends on the seed."""
    return (step for step in steps if step < STEPS - (script.rank + script.draw.seed) % script.size)


class JoinThroughTheWrapper(Script):
    traits, excludes = "loop", "collectives extra-passes buffers unused own"

    def train(self, steps):
        with self.model.join():
            super().train(uneven(self, steps))


class JoinOfAList(Script):
    traits, excludes = "loop", JoinThroughTheWrapper.excludes

    def train(self, steps):
        with Join([self.model]):
            super().train(uneven(self, steps))


class JoinAndDivideByThoseLeft(Script):
    traits, excludes = "loop", JoinThroughTheWrapper.excludes

    def train(self, steps):
        with self.model.join(divide_by_initial_world_size=False):
            super().train(uneven(self, steps))


class JoinAndStopWithTheFirst(Script):
    traits, excludes = "loop", JoinThroughTheWrapper.excludes

    def train(self, steps):
        with contextlib.suppress(RuntimeError), self.model.join(throw_on_early_termination=True):
            super().train(uneven(self, steps))


class Adversary(Script):
    """As in a GAN, the critic takes more steps, and the model's backward() runs through the critic's wrapper."""

    traits, excludes = "collectives", "scaled autocast"

    def after_wrapping(self):
        critic = nn.Sequential(nn.Linear(OUTPUTS, 7), nn.Tanh(), nn.Linear(7, 1))
        self.critic_optimizer = torch.optim.SGD(critic.parameters(), 0.1)
        self.critic = self.wrap(critic, self.critic_optimizer)

    def before_step(self):
        for part in range(2):
            inputs, real = self.batch(5 + part)
            self.critic_optimizer.zero_grad()
            (self.critic(real) - 1).square().mean().backward()
            self.critic(inputs[:, -OUTPUTS:]).square().mean().backward()
            self.critic_optimizer.step()

    def loss(self, part=0):
        inputs, targets = self.batch(part)
        made = self.predict(self.model, inputs)
        return mse_loss(made, targets) + (self.critic(made) - 1).square().mean()

    def after_training(self):
        self.observe("critic", list(self.critic.parameters()))


class WrapAgain(Script):
    traits = "rewraps collectives"

    def after_step(self):
        if self.is_time:
            self.model = self.wrap(self.model.module, self.optimizer, **self.flags)


class UnfreezeAndWrapAgain(Script):
    traits, excludes = "rewraps collectives new-optimizer", "rewraps"

    def build(self):
        self.net.middle.requires_grad_(False)

    def after_step(self):
        if self.is_time:
            del self.model
            self.net.middle.requires_grad_(True)
            self.optimizer = self.make_optimizer(self.net.parameters())
            self.model = self.wrap(self.net, self.optimizer, **self.flags)


HABITS = {habit.__name__: habit for habit in Script.__subclasses__()}


@dataclasses.dataclass(frozen=True)
class Draw:
    seed: int
    habits: tuple
    model: str
    optimizer: str
    special_step: int
    ranks: int
    stale_mode: str

    def script(self, wrap):
        return type("Drawn", self.habits, {})(self, wrap)

    def __str__(self):
        return f"seed {self.seed}: {','.join(h.__name__ for h in self.habits)} ({self.model}, {self.optimizer})"


def fits(habit, others):
    def objects(one, other):
        return set(other.traits.split()) & (set(one.excludes.split()) | (set(one.traits.split()) & SINGLE))

    return not any(habit is other or objects(habit, other) or objects(other, habit) for other in others)


@functools.cache
def deal(number):
    """The habits of DRAWS_PER_DEAL scripts. Each habit is dealt once, and then the scripts are filled up at random."""
    choices = random.Random(f"deal {number}")
    hands = [[] for _ in range(DRAWS_PER_DEAL)]
    for habit in sorted(choices.sample(list(HABITS.values()), len(HABITS)), key=lambda habit: not habit.refusal):
        served = (hand for hand in hands if not any(other.refusal for other in hand))  # A refusal tests no other habit.
        min((hand for hand in served if fits(habit, hand)), key=len).append(habit)
    for hand in hands:
        for _ in range(choices.randint(2, 5) - len(hand)):
            hand.append(choices.choice([h for h in HABITS.values() if fits(h, hand) and not h.refusal]))
    return hands


def draw(seed, habits=None):
    """The script of a seed. `habits` replaces those that it would have."""
    choices = random.Random(seed)
    habits = habits or deal(seed // DRAWS_PER_DEAL)[seed % DRAWS_PER_DEAL]
    return Draw(
        seed=seed,
        habits=tuple(habit for habit in HABITS.values() if habit in habits),
        model=choices.choice(list(MODELS)),
        optimizer=choices.choice(list(OPTIMIZERS)),
        special_step=choices.randint(1, 4),
        ranks=choices.choice([2, 3]),
        stale_mode=choices.choice(STALE_MODES),
    )
