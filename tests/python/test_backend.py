"""The results of the torch.distributed backend's calls, against one process's arithmetic."""

import functools
import random
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import hear, proc_entries, results, tell, wait_for

import paceline.torch  # noqa: F401

pytestmark = pytest.mark.wrapper
Op = dist.ReduceOp
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
# Empty, within a frame, within one phase, and of more pieces than a window has.
COUNTS = (0, 1, 237, 5003, 2_000_003)
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("PACELINE_TRANSPORT", request.param)


def run(function, size):
    return results(function, size, backend="paceline")


def values(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        result = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
    else:
        low, high = (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        result = torch.randint(low, high, shape, generator=generator, dtype=dtype, device="cpu")
    return result.to(torch.get_default_device())


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def in_rank_order(combine, tensors):
    wide = [each.cpu().float() if each.dtype in (torch.float16, torch.bfloat16) else each.cpu() for each in tensors]
    return functools.reduce(combine, wide)


def check_every_collective(count, tensor_of):
    """`tensor_of` gives a tensor with the values of its argument."""
    rank, size = dist.get_rank(), dist.get_world_size()
    root, given = size - 1, [values(each, size, count) for each in range(size)]
    total, own = in_rank_order(torch.add, given).to(given[0].device), given[rank]

    def blank(*shape):
        return tensor_of(torch.full(shape, -1.0))

    def check(tensor, call, want):
        call(tensor)
        assert_same(torch.stack(tensor) if isinstance(tensor, list) else tensor, want)

    firsts, mine = torch.stack([each[0] for each in given]), torch.stack([each[rank] for each in given])
    check(tensor_of(own[0]), dist.all_reduce, total[0])
    check(tensor_of(own[0]), lambda t: dist.reduce(t, root), (total if rank == root else own)[0])
    check(tensor_of(own[0]), lambda t: dist.broadcast(t, root), given[root][0])
    check([blank(count) for _ in given], lambda t: dist.all_gather(t, tensor_of(own[0])), firsts)
    check(blank(size, count), lambda t: all_gather_single(t, tensor_of(own[0])), firsts)
    check(blank(count), lambda t: dist.reduce_scatter(t, list(map(tensor_of, own))), total[rank])
    check(blank(count), lambda t: reduce_scatter_single(t, tensor_of(own)), total[rank])
    check([blank(count) for _ in given], lambda t: dist.all_to_all(t, list(map(tensor_of, own))), mine)
    check(blank(size, count), lambda t: dist.all_to_all_single(t, tensor_of(own)), mine)
    parts = list(map(tensor_of, own)) if rank == root else None
    check(blank(count), lambda t: dist.scatter(t, parts, root), given[root][rank])
    if rank == root:
        check([blank(count) for _ in given], lambda t: dist.gather(tensor_of(own[0]), t, root), firsts)
    else:
        dist.gather(tensor_of(own[0]), None, root)
    sending = dist.isend(tensor_of(own[0]), (rank + 1) % size)
    check(blank(count), lambda t: dist.irecv(t, (rank - 1) % size).wait(), given[rank - 1][0])
    sending.wait()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_collective_gives_the_bits_of_rank_order_at_every_size(transport, size):
    run(lambda _: [check_every_collective(count, torch.clone) for count in COUNTS], size)


def test_columns_of_a_matrix_work_as_inputs_and_outputs_and_the_other_columns_stay():
    def script(_):
        matrices = []

        def column(tensor):
            matrices.append(torch.stack([torch.full_like(tensor, 7), tensor, torch.full_like(tensor, 9)], -1))
            return matrices[-1][..., 1]

        check_every_collective(301, column)
        assert all((each[..., 0] == 7).all() and (each[..., 2] == 9).all() for each in matrices)

    run(script, 3)


def test_every_type_has_every_reduction_that_suits_it():
    def reduced(op, tensors):
        tensor = tensors[dist.get_rank()].clone()
        dist.all_reduce(tensor, op)
        return tensor.cpu()

    def script(_):
        arithmetic = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
        bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
        for dtype in (*FLOATS, *INTEGERS, torch.bool):
            given = [values(rank, 2051, dtype=dtype) for rank in range(3)]
            for rank, special in enumerate((torch.nan, torch.inf, -torch.inf) if dtype in FLOATS else ()):
                given[rank][rank : rank + 2] = special
            for op, combine in (arithmetic if dtype in FLOATS else arithmetic | bitwise).items():
                assert_same(reduced(op, given), in_rank_order(combine, given).to(dtype))
            if dtype in FLOATS:
                assert_same(reduced(Op.AVG, given), (in_rank_order(torch.add, given) / 3).to(dtype))
            elif dtype != torch.bool:  # Their sums overflow.
                sums = map(sum, zip(*(each.tolist() for each in given), strict=True))
                assert reduced(Op.AVG, given).tolist() == [abs(each) // 3 * (-1 if each < 0 else 1) for each in sums]
        for dtype in (torch.uint16, torch.uint32, torch.uint64):
            given = [torch.tensor([torch.iinfo(dtype).max - rank, rank], dtype=dtype) for rank in range(3)]
            assert reduced(Op.MAX, given).tolist() == [torch.iinfo(dtype).max, 2]
        given = [values(rank, 99, dtype=torch.complex64) for rank in range(3)]
        assert_same(reduced(Op.SUM, given), in_rank_order(torch.add, given))
        given = [values(rank, 99).to(torch.float8_e4m3fn) for rank in range(3)]
        want = sum(each.cpu().float() for each in given).to(torch.float8_e4m3fn)
        assert_same(reduced(Op.SUM, given).float(), want.float())
        given = [values(rank, 99) for rank in range(3)]
        assert_same(reduced(dist._make_nccl_premul_sum(0.25), given), in_rank_order(torch.add, given) / 4)
        given = [each.bfloat16() for each in given]
        want = in_rank_order(torch.add, [each.float() * 0.3 for each in given]).bfloat16()
        assert_same(reduced(dist._make_nccl_premul_sum(0.3), given), want)

    run(script, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_widened_and_rounded_as_pytorch_does(dtype):
    def script(rank):
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        for shift in (0, 1, 1000, 2**15 + 1, 40_000):
            given = [every, every.roll(shift)]
            for op, combine in ((Op.SUM, torch.add), (Op.PRODUCT, torch.mul)):
                dist.all_reduce(tensor := given[rank].clone(), op)
                assert_same(tensor.cpu(), in_rank_order(combine, given).to(dtype))

    run(script, 2)


def test_an_output_may_overlap_the_input(transport):
    def script(rank):
        count = 700_001
        given = [values(each, 3, count) for each in range(3)]
        dist.all_to_all_single(tensor := given[rank].clone(), tensor)
        assert_same(tensor, torch.stack([each[rank] for each in given]))
        for places in ([0, 1, 2], [0, 0, 0]):
            reduce_scatter_single((tensor := given[rank].clone())[places[rank]], tensor)
            assert_same(tensor[places[rank]], (given[0] + given[1] + given[2])[rank])
            all_gather_single(tensor := given[rank].clone(), tensor[places[rank]])
            assert_same(tensor, torch.stack([each[place] for each, place in zip(given, places, strict=True)]))

    run(script, 3)


def test_ranks_may_give_unequal_parts_and_sparse_tensors():
    def script(rank):
        parts = [torch.full((each, 2), each) for each in range(3)]
        dist.all_gather(outputs := [torch.empty_like(each) for each in parts], parts[rank])
        assert_same(outputs, parts)
        rows = torch.empty(3 * rank, 2, dtype=torch.int64)
        dist.all_to_all_single(rows, torch.cat(parts) + 10 * rank, [rank] * 3, [0, 1, 2])
        assert_same(rows, torch.cat([parts[rank] + 10 * each for each in range(3)]))
        dist.all_gather_object(objects := [None] * 3, "x" * rank)
        assert objects == ["", "x", "xx"]
        dense = [values(each, 6, 2) * (torch.arange(6) < 2 * each)[:, None] for each in range(3)]
        dist.all_reduce(sparse := dense[rank].to_sparse(1))
        assert_same(sparse.to_dense(), sum(dense))

    run(script, 3)


def test_messages_are_matched_by_tag_in_the_order_of_their_sends(transport):
    def script(rank):
        draw = random.Random(0)
        plan = [(draw.randrange(4), draw.choice([0, 3, 1024, 1025, 300_001])) for _ in range(60)]
        other = 1 - rank
        sends = [dist.isend(values(at + rank, count), other, tag=tag) for at, (tag, count) in enumerate(plan)]
        for at, (tag, count) in sorted(enumerate(plan), key=lambda entry: -entry[1][0]):
            tensor = torch.empty(count)
            assert dist.recv(tensor, other if at % 2 else None, tag=tag) == other
            assert_same(tensor, values(at + other, count))
            if at % 7 == 0:
                dist.all_reduce(torch.ones(1))
        assert all(each.wait() for each in sends)

    run(script, 2)


def test_a_send_and_a_receive_that_are_only_polled_both_complete():
    def script(rank):
        tensor = values(rank, 500_000, 2)[:, 0]
        wait_for((dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)).is_completed)
        assert_same(tensor, values(0, 500_000, 2)[:, 0])

    run(script, 2)


def test_asynchronous_calls_go_on_while_the_script_does_something_else():
    def script(rank):
        tensor = torch.ones(3_000_000, device="cpu")
        dist.all_reduce(tensor, async_op=True)  # Nothing holds the work.
        wait_for(lambda: bool((tensor == 2).all()))

    run(script, 2)


def test_futures_chain_and_a_callback_may_wait_for_a_further_collective():
    def script(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] + 1

        for _ in range(20):
            future = dist.all_reduce(torch.ones(400_000), async_op=True).get_future().then(again)
            assert_same(future.wait(), torch.full((400_000,), 5.0))

    run(script, 2)


def test_a_callback_may_wait_for_a_later_calls_future():
    def script(rank):
        if rank == 1:
            hear("chained")
        first, second = (dist.all_reduce(torch.ones(9) * each, async_op=True).get_future() for each in (1, 2))
        total = first.then(lambda done: done.value()[0] + second.wait()[0])
        tell("chained") if rank == 0 else None
        assert_same(total.wait(), torch.full((9,), 6.0))

    run(script, 2)


def test_collectives_in_callbacks_keep_their_order_among_the_scripts_own():
    """As under PowerSGD. All have one shape, so no check could tell them apart."""

    def script(rank):
        def again(future):
            return dist.all_reduce(future.value()[0] * 100, async_op=True).get_future().wait()[0]

        draw, futures = random.Random(rank), []
        for at in range(40):
            futures.append(dist.all_reduce(torch.full((9,), at), async_op=True).get_future().then(again))
            time.sleep(draw.choice([0, 0, 0.003]))
        assert [each.wait()[0].item() for each in futures] == [400 * at for at in range(40)]

    run(script, 2)


def test_a_later_wait_covers_earlier_calls_on_copies():
    def script(_):
        matrices = [torch.ones(5, 2) for _ in range(6)]
        for each in matrices:
            dist.all_reduce(each[:, 0], async_op=True)
        dist.barrier()
        assert all(each.tolist() == [[2, 1]] * 5 for each in matrices)

    run(script, 2)


def test_an_asynchronous_sparse_sum_does_not_wait():
    def script(rank):
        if rank == 1:
            hear("started")
        work = dist.all_reduce(tensor := torch.eye(3).to_sparse(), async_op=True)
        tell("started") if rank == 0 else None
        assert work.wait() and tensor.coalesce().values().tolist() == [2] * 3

    run(script, 2)


def test_calls_work_in_compiled_code_and_in_the_groups_short_forms():
    def script(rank):
        @torch.compile(backend="eager")
        def compiled(tensor):
            dist.broadcast(tensor := tensor + 1, 1)
            dist.all_reduce(tensor, async_op=True).wait()
            return tensor * 10

        assert compiled(torch.tensor([rank])).item() == 40
        dist.group.WORLD.allreduce([tensor := torch.tensor([rank])], op=Op.MAX).wait()
        assert tensor.item() == 1

    run(script, 2)


def test_a_thread_that_outlives_the_script_keeps_its_group():
    def script(rank):
        def late():
            time.sleep(0.3)
            dist.barrier()
            tell(f"done-{rank}")

        threading.Thread(target=late).start()

    run(script, 2)
    assert Path("done-0").exists() and Path("done-1").exists()


def test_threads_use_groups_of_their_own_at_once(transport):
    def script(rank):
        sums = {}

        def add_up(at, group):
            for step in range(200):
                dist.all_reduce(tensor := torch.full((1 + step * 400 * at,), step + rank, device="cpu"), group=group)
                sums[at] = sums.get(at, 0) + int(tensor[-1])

        threads = [threading.Thread(target=add_up, args=(at, dist.new_group())) for at in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert sums == dict.fromkeys(range(3), 200**2)

    run(script, 2)


def test_subgroups_and_a_second_start_work_and_leave_no_thread_or_file_behind(tmp_path):
    def script(rank):
        for attempt in range(3):
            pair = dist.new_group([0, 2])
            if rank != 1:
                dist.broadcast(tensor := torch.tensor([rank]), 2, pair)
                pair.allreduce(tensor).wait()
                assert tensor.item() == 4
            dist.all_reduce(torch.ones(100_000), async_op=True).get_future().wait()
            del pair
            dist.destroy_process_group()
            assert threading.active_count() == 1
            if attempt == 1:
                threads, files = proc_entries("task"), proc_entries("fd")
            elif attempt == 2:
                assert proc_entries("fd") == files
                # The kernel may still list a joined thread.
                wait_for(lambda most=threads: proc_entries("task") <= most)
            dist.init_process_group("paceline", f"file://{tmp_path}/store-{attempt}", rank=rank, world_size=3)

    run(script, 3)
