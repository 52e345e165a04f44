"""A GPU runs behind the host. Here it is made to run far behind, so that a missing wait spoils the result."""

import contextlib

import pytest
import torch
from gpu_scripts import communicate, train
from networks import alone, assert_close, loss_of, mlp, prepared, sgd
from ranks import results

import paceline

pytestmark = [pytest.mark.wrapper, pytest.mark.skipif("config.getoption('device') != 'cuda'", reason="it needs a GPU")]

each_stream = pytest.mark.parametrize("on_side_stream", [False, True])
LAG_CYCLES = 100_000_000  # About 50 ms.
STEPS = 6


def lag(*_):
    torch.cuda._sleep(LAG_CYCLES)


@contextlib.contextmanager
def stream(is_side_stream):
    """The job's tables were declared on the default stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if is_side_stream else None):
        yield
    torch.cuda.synchronize()


def train_behind(model, optimizer, rank):
    for parameter in model.parameters():
        parameter.register_hook(lag)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        lag()
        optimizer.step()
        if step == STEPS // 2:
            lag()
            model.job.sync()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@each_stream
@pytest.mark.parametrize(("consistency", "size"), [("bsp", 2), ("ssp", 1)])
def test_a_model_trains_as_in_one_process(consistency, size, on_side_stream):
    def run(rank):
        model, optimizer = prepared(mlp(), sgd, consistency, correction="none")
        with stream(on_side_stream):
            return train_behind(model, optimizer, rank)

    expected = alone(range(size), range(STEPS))
    for weights in results(run, size):
        assert_close({name.removeprefix("module."): tensor for name, tensor in weights.items()}, expected)


@each_stream
@pytest.mark.parametrize("call", ["push_pull", "pull", "pull_stored", "sync", "resume"])
def test_a_call_waits_for_the_gpu_to_write_the_gradient_and_to_read_the_weights(call, on_side_stream):
    def run(_):
        with paceline.Worker() as worker:
            table = worker.dense("t", {"w": torch.full((300_000,), 5.0)})
            worker.save("five")
            weights, gradient = table.weights["w"], table.gradients["w"]
            with stream(on_side_stream):
                seen = torch.empty_like(weights)  # Allocating, and loading a kernel, may wait for the GPU.
                gradient.fill_(0)
                lag()
                gradient.fill_(1)
                table.push_pull()
                if call != "push_pull":
                    table.push()
                lag()
                seen.copy_(weights)
                worker.resume("five") if call == "resume" else getattr(worker if call == "sync" else table, call)()
                return seen.unique().tolist(), weights.unique().tolist()

    assert results(run, 1) == [([6], [5 if call == "resume" else 7])]


@each_stream
def test_all_reduce_waits_for_its_array(on_side_stream):
    def run(rank):
        with paceline.Worker() as worker:
            arrays = [torch.zeros(300_000) for _ in range(3)]
            worker.all_reduce(arrays[0].fill_(0))
            with stream(on_side_stream):
                for step, array in enumerate(arrays):
                    lag()
                    worker.all_reduce(array.fill_(2 * rank + step))
            return [array.unique().tolist() for array in arrays]

    assert results(run, 2) == [[[1], [2], [3]]] * 2


@contextlib.contextmanager
def no_host_wait():
    """PyTorch then raises at a blocking copy, at .item() and at a stream's synchronize()."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_stream
def test_a_step_of_bsp_makes_no_host_wait_but_the_tables(on_side_stream):
    @contextlib.contextmanager
    def behind():
        lag()
        with no_host_wait():
            yield

    got = results(lambda rank: train(rank, "cuda", "bsp", behind, on_side_stream), 2)
    assert_close(got[1], got[0], 0)
    assert_close(got, results(lambda rank: train(rank, "cuda", "bsp"), 2))


@each_stream
def test_an_asynchronous_call_returns_before_the_gpu_has_written_its_tensor(on_side_stream):
    @contextlib.contextmanager
    def behind():
        for _ in range(4):
            lag()
        with no_host_wait():
            yield
        assert not torch.cuda.current_stream().query()

    def run(rank):
        with stream(on_side_stream):
            communicate(rank, "cuda")  # Allocating, and loading a kernel, may wait for the GPU.
            return communicate(rank, "cuda", behind)

    expected = results(lambda rank: communicate(rank, "cpu"), 2, backend="paceline")
    assert_close(results(run, 2, backend="paceline"), expected, 0)
