"""Well-known training loops, rewritten small in public_loops/, train with only the wrapper changed."""

import pytest
import torch
from networks import assert_close
from public_loops import imagenet, nano_gpt, word_language_model
from ranks import results
from torch.nn.parallel import DistributedDataParallel

import paceline.torch

pytestmark = pytest.mark.wrapper

each_loop = pytest.mark.parametrize(
    "loop", [word_language_model, imagenet, nano_gpt], ids=lambda loop: loop.__name__.rpartition(".")[2]
)


def run(loop, consistency, **settings):
    """The loop's final weights and its validation losses, under a mode or under "ddp"."""
    jobs = []

    def wrap(model, *optimizer):
        if consistency == "ddp":
            return DistributedDataParallel(model)
        model, _ = paceline.torch.prepare(model, *optimizer, consistency=consistency)
        jobs.append(model.job)
        return model

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    device = torch.get_default_device()
    with torch.device("cpu"):  # The loops load their data on the CPU, and move it.
        model, losses = loop.main(wrap, device, **settings)
    # Under DDP, the other ranks' buffers are their own until the next pass.
    tensors = model.state_dict() if torch.distributed.get_rank() == 0 else dict(model.named_parameters())
    weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    for job in jobs:
        job.close()
    return {"weights": weights, "losses": losses}


def assert_learnt(outcome):
    assert outcome["losses"][-1] < outcome["losses"][0] / 2


@each_loop
def test_bsp_gives_ddps_weights_and_losses(loop):
    pairs = results(lambda _: (run(loop, "bsp"), run(loop, "ddp")), 2)
    assert_learnt(pairs[0][1])
    for ours, theirs in pairs:
        assert_close(ours, theirs)


@each_loop
def test_it_learns_under_ssp(loop):
    assert_learnt(results(lambda _: run(loop, "ssp"), 2)[0])


@pytest.mark.parametrize("writer", ["ddp", "bsp"])
def test_imagenet_resumes_as_if_it_had_never_stopped(writer):
    """DDP's checkpoint has `module.` before its keys."""

    def resumed_and_whole(_):
        run(imagenet, writer, epochs=1, save="checkpoint.pt")
        return run(imagenet, "bsp", resume="checkpoint.pt"), run(imagenet, "ddp")

    for resumed, whole in results(resumed_and_whole, 2):
        assert_close(resumed["weights"], whole["weights"])
        assert_close(resumed["losses"], whole["losses"][1:])
