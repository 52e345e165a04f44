"""Under bsp: backward passes that fail, or that only some ranks make."""

import contextlib

import pytest
import torch
from networks import alone, alone_on, assert_close, batch, loss_of, mlp, prepared, train
from ranks import outcomes, results

import paceline

pytestmark = pytest.mark.wrapper


def fail_in_backward(model, rank, step):
    hook = model.module[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(model, rank, step).backward()
    hook.remove()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("failing", [(0,), (1,), (0, 1)])
def test_a_backward_pass_that_raises_counts_for_nothing_and_can_be_made_again(failing, set_to_none):
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(5):
            optimizer.zero_grad(set_to_none)
            if step == 2 and rank in failing:
                fail_in_backward(model, rank, 9)
                optimizer.zero_grad(set_to_none)
            loss_of(model, rank, step).backward()
            optimizer.step()
        return model.state_dict(), model.job.samples

    assert_close(results(run, 2), [(alone([0, 1], range(5)), 80)] * 2)


def test_a_rank_that_drops_a_failed_batch_has_one_fewer():
    def run(rank):
        model, optimizer = prepared(mlp())
        if rank == 1:
            fail_in_backward(model, rank, 0)
        train(model, optimizer, [rank], range(rank, 6))
        model.job.sync()
        return model.state_dict()

    assert_close(results(run, 2), [alone_on([*([(0, step), (1, step + 1)] for step in range(5)), [(0, 5)]])] * 2)


def test_one_rank_may_take_gradients_of_inputs_through_the_wrapper():
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(4):
            train(model, optimizer, [rank], [step])
            if rank == 0:
                inputs = batch(0, 9)[0].requires_grad_()
                torch.autograd.grad(model.eval()(inputs).sum(), inputs)
                with model.no_sync():
                    model(inputs).sum().backward()
                model.train()
            torch.distributed.barrier()
        return model.state_dict(), model.job.samples

    assert_close(results(run, 2), [(alone([0, 1], range(4)), 64)] * 2)


@pytest.mark.parametrize("through_wrapper", [True, False])
def test_one_ranks_extra_gradient_that_would_meet_the_others_step_is_refused(through_wrapper):
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(4):
            if (rank, step) == (0, 1) and through_wrapper:
                loss_of(model.eval(), rank, 9).backward()
                model.train()
            optimizer.zero_grad()
            loss_of(model, rank, step).backward()
            if (rank, step) == (0, 1) and not through_wrapper:
                loss_of(model.module, rank, 9).backward()
            optimizer.step()

    for error in outcomes(run, 2):
        assert isinstance(error, paceline.InputError) and "a backward pass that the others did not" in str(error)


def test_gradients_that_a_script_assigns_or_gets_from_the_models_own_method_are_averaged():
    def run(rank):
        model, optimizer = prepared(mlp())
        for step in range(3):
            gradients = torch.autograd.grad(loss_of(model, rank, step), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
        type(model.module).loss = loss_of
        optimizer.zero_grad()
        model.loss(rank, 3).backward()
        mean = model.module[0].bias.grad.clone()
        optimizer.step()
        return model.state_dict(), mean

    (state, mean), (_, other_mean) = results(run, 2)
    assert_close((state, mean), (alone([0, 1], range(4)), other_mean))


@pytest.mark.parametrize("consistency", ["bsp", "ssp"])
@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_only_training_counts_as_samples(consistency, in_eval_mode):
    def run(_):
        model, optimizer = prepared(mlp(), consistency=consistency)
        for step in range(3):
            model.train(not in_eval_mode)
            for part in range(2):
                with model.no_sync() if part == 0 else contextlib.nullcontext():
                    loss_of(model, part, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            model(batch(0, 0, 100)[0])
            model.eval()(batch(0, 0, 100)[0])
        return model.job.samples

    assert results(run, 1) == [48]
