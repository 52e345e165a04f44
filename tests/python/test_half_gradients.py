"""Under bsp, the gradients of bf16 and fp16 parameters travel at their own size."""

import pytest
import torch
from networks import assert_all_equal, assert_close, loss_of, mlp, prepared, sgd, train
from ranks import die, results
from torch import nn

import paceline

pytestmark = pytest.mark.wrapper
each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


class Mixed(nn.Module):
    """With a norm in float32, and odd numbers of values."""

    def __init__(self, dtype):
        super().__init__()
        self.layers, self.norm = mlp(), nn.LayerNorm(5)
        self.convert(dtype)

    def convert(self, dtype):
        self.layers.to(dtype)

    def forward(self, inputs):
        return self.norm(self.layers(inputs).float())


def prepared_in(dtype, travels_as_float):
    """A parameter that is converted after prepare() keeps its place in the table."""
    model, optimizer = prepared(Mixed(torch.float32 if travels_as_float else dtype))
    model.module.convert(dtype)
    return model, optimizer


@each_type
def test_they_take_half_the_bytes_and_give_the_bits_of_float32_through_a_loss_and_a_resume(dtype):
    def trained(travels_as_float):
        def run(rank):
            model, optimizer = prepared_in(dtype, travels_as_float)
            train(model, optimizer, [rank], range(3))
            pushed = model.job.stats()["bytes_pushed"]
            model.job.save("saved")
            train(model, optimizer, [rank], range(3, 5))
            model.job.resume("saved")
            train(model, optimizer, [rank], range(3, 5))
            model.job.sync()
            if rank == 1:
                die()
            return train(model, optimizer, [rank], range(5, 8)), pushed

        return results(run, 3)[::2]

    (ours, our_bytes), (others, _) = trained(travels_as_float=False)
    (expected, float_bytes), _ = trained(travels_as_float=True)
    assert_all_equal([expected, ours, others])
    assert 0.5 < our_bytes / float_bytes < 0.53


@each_type
def test_tiny_infinite_and_undefined_gradients_pass_as_in_float32(dtype):
    tiny, most = torch.finfo(dtype).smallest_normal, torch.finfo(dtype).max
    given = [
        [tiny / 8, tiny / 4, most, torch.inf, torch.inf, torch.nan, 1],
        [tiny / 8, -tiny, most, 1, -torch.inf, 1, 1 + torch.finfo(dtype).eps],
    ]

    def run(rank):
        model, _ = prepared(nn.Linear(7, 1, bias=False).to(dtype))
        model.module.weight.register_hook(lambda gradient: gradient.new_tensor([given[rank]]))
        model(torch.ones(1, 7, dtype=dtype)).sum().backward()
        return model.module.weight.grad[0].clone()

    for mean in results(run, 2):
        torch.testing.assert_close(mean, (torch.tensor(given) / 2).sum(0).to(dtype), atol=0, rtol=0, equal_nan=True)


def test_a_parameter_that_is_widened_after_prepare_is_refused():
    def run(rank):
        model, _ = prepared(mlp().bfloat16())
        model.float()
        with pytest.raises(paceline.InputError, match=r"was torch.bfloat16 at prepare\(\), which would round"):
            loss_of(model, rank, 0).backward()

    results(run, 1)


@pytest.mark.parametrize("settings", [{"consistency": "switch", "switch_latest": 32}, {"compression": "bf16"}])
def test_a_switch_and_a_codec_keep_a_table_of_float32(settings):
    def run(rank):
        model, optimizer = prepared(mlp().bfloat16(), sgd, **settings)
        train(model, optimizer, [rank], range(5))
        model.job.sync()
        return model.state_dict()

    states = results(run, 2)
    assert_all_equal(states)
    assert_close(states[0], mlp().bfloat16().state_dict(), 0.2)
