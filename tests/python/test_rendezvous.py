"""How ranks find each other: after a restart, under MPICH, under launchers that are unknown, and with other secrets."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from ranks import PATIENCE_S, hear, outcomes, results, servers, started, tell

import paceline

MEAN_OF_RANKS = """
import os, numpy, paceline
with paceline.Worker() as worker:
    mean = numpy.array([float(worker.rank)])
    worker.all_reduce(mean)
    os.write(1, f"{worker.rank} of {worker.workers}: {mean[0]}\\n".encode())
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def export(variables, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))


def mean_of_ranks(**options):
    with paceline.Worker(**options) as worker:
        mean = np.array([float(worker.rank)])
        worker.all_reduce(mean)
        return mean[0]


@pytest.mark.parametrize("has_group", [False, True])
@pytest.mark.parametrize("counts", ["00", "01"])
def test_ranks_that_start_again_on_a_store_that_outlived_them(has_group, counts):
    """An agent counts only the restarts that its own ranks caused, so their counts may differ or stay the same."""

    def attempt(number, size, late_rank):
        def run(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=hear("port"))
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            os.environ["TORCHELASTIC_RESTART_COUNT"] = counts[rank % 2] if number else "0"
            if has_group:  # Gloo itself would trip over its old keys.
                from torch.testing._internal.distributed import fake_pg  # noqa: F401

                store = dist.TCPStore("127.0.0.1", int(hear("port")))
                dist.init_process_group("fake", store=store, rank=rank, world_size=size)
            time.sleep(0.5 * (rank == late_rank))
            return mean_of_ranks()

        return results(run, 0, outsiders=size)

    def agent(_):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        tell("port", str(store.port))
        signal.pause()

    # Not in this process, where a rank could be forked while the store's thread holds the resolver's lock.
    with started(agent, 0, outsiders=1):
        assert [attempt(0, 2, 0), attempt(1, 2, 0), attempt(2, 3, 1)] == [[0.5] * 2, [0.5] * 2, [1] * 3]


def test_a_rank_that_does_not_come_is_named_though_its_old_keys_are_there():
    def run(rank):
        assert mean_of_ranks() == 1
        if rank != 2:
            mean_of_ranks(join_seconds=2)

    assert [str(error)[:19] for error in outcomes(run, 3)[:2]] == ["rank 2 did not join"] * 2


def test_ranks_that_ask_for_different_numbers_of_shards():
    for error in outcomes(lambda rank: mean_of_ranks(shards=2 - rank), 2):
        assert isinstance(error, paceline.InputError) and "ask for 1 and 2 shards" in str(error)


@pytest.mark.skipif(not shutil.which("mpiexec.hydra"), reason="needs MPICH or Intel MPI")
def test_two_jobs_under_hydra_at_once_and_one_of_one_rank():
    def start(ranks):  # A shell stands between the launcher and each rank.
        command = ["mpiexec.hydra", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", str(ranks)]
        command += ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", MEAN_OF_RANKS]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"HOME": str(Path.cwd())})

    for ranks, job in [(ranks, start(ranks)) for ranks in (3, 3, 1)]:
        lines = sorted(job.communicate(timeout=PATIENCE_S)[0].splitlines())
        assert lines == [f"{rank} of {ranks}: {(ranks - 1) / 2}" for rank in range(ranks)]


@pytest.mark.parametrize("launch", ["one host", "Intel MPI", "address"])
def test_hydras_variables_come_before_those_of_the_slurm_step_that_it_runs_in(launch):
    options = {"address": f"127.0.0.1:{free_port()}"} if launch == "address" else {}

    def run(rank):
        os.environ.update(HOME=str(Path.cwd()), SLURM_STEP_ID="0", SLURM_PROCID="0", SLURM_NTASKS="1")
        os.environ.update(PMI_RANK=str(rank), PMI_SIZE="3", MPI_LOCALNRANKS="3" if launch == "one host" else "1")
        if launch == "Intel MPI":
            os.environ["I_MPI_HYDRA_UUID"] = "1234"
            options["address"] = "127.0.0.1"
        if launch == "address":
            with pytest.raises(paceline.InputError, match="gives its job no name"):
                paceline.Worker(address="127.0.0.1")
        return mean_of_ranks(**options)

    assert results(run, 0, outsiders=3) == [1] * 3


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=0",
        "WORLD_SIZE=2",
        "LOCAL_RANK=0",
        "PMIX_RANK=0",
        "PMI_SIZE=3 PMI_RANK=0",
        "PMI_ID=0",
        "OMPI_COMM_WORLD_RANK=1",
        "SLURM_PROCID=1",
        "MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=0",
        "PALS_RANKID=0 PALS_LOCAL_SIZE=1",
        "ALPS_APP_PE=3",
        "FLUX_JOB_SIZE=2 FLUX_TASK_RANK=1",
        "JSM_NAMESPACE_SIZE=6",
        "HOROVOD_SIZE=4 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1",
    ],
)
def test_a_sign_of_several_ranks_is_refused_by_name(variables, monkeypatch):
    export(variables, monkeypatch)
    with pytest.raises(paceline.InputError, match=f"^{variables.split()[0].replace('=', ' is ')}, .* torchrun"):
        paceline.Worker()


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4",
        "PBS_JOBID=7 PBS_NP=4 PBS_VNODENUM=0",
        "LOCAL_RANK=-1",
        "WORLD_SIZE=1 LOCAL_RANK=0",
        "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0",
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 PMIX_RANK=0",
        "FLUX_JOB_SIZE=1 FLUX_TASK_RANK=0 PMI_RANK=0 PMI_SIZE=1",
    ],
)
def test_one_process_trains_alone(variables, monkeypatch):
    export(variables, monkeypatch)
    assert mean_of_ranks() == 0


def assert_all_name_the_secret(errors, odd_rank):
    for rank, error in enumerate(errors):
        assert isinstance(error, paceline.Error) and "its secret is not this process's" in str(error), error
        assert rank == odd_rank or f" {odd_rank} cannot join" in str(error)


@pytest.mark.parametrize("launcher", ["group", "torchrun", "srun", "srun with an address"])
def test_every_rank_names_the_one_with_another_secret(launcher):
    port = free_port()

    def run(rank):
        if launcher == "torchrun":
            os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        elif launcher != "group":
            os.environ.update(HOME=str(Path.cwd()), SLURM_STEP_ID="0", SLURM_PROCID=str(rank), SLURM_NTASKS="3")
            os.environ["SLURM_STEP_NUM_NODES"] = "1"
        if rank == 1:
            os.environ["PACELINE_SECRET"] = "not the secret of the others"
        time.sleep(rank == 2)
        mean_of_ranks(**({"address": f"127.0.0.1:{port}"} if "address" in launcher else {}))

    assert_all_name_the_secret(outcomes(run, 3) if launcher == "group" else outcomes(run, 0, 3), 1)
    assert not list(Path().glob(".paceline/coordinator-*"))


def test_the_ranks_of_a_served_job_name_the_one_with_another_secret_and_the_job_waits_on():
    def run(rank):
        secret = os.environ["PACELINE_SECRET"]
        os.environ["PACELINE_SECRET"] += "!" * rank
        with pytest.raises(paceline.InputError) as refusal:
            paceline.Worker(coordinator=address)
        os.environ["PACELINE_SECRET"] = secret
        assert mean_of_ranks(coordinator=address) == 0.5
        return [refusal.value]

    with servers("--workers=2") as (_, address):
        assert_all_name_the_secret([error for (error,) in results(run, 2)], 1)


def test_a_stranger_cannot_end_a_job_that_is_starting():
    address = f"127.0.0.1:{free_port()}"

    def run(rank):
        os.environ.update(HOME=str(Path.cwd()), SLURM_STEP_ID="0", SLURM_PROCID=str(min(rank, 1)), SLURM_NTASKS="2")
        if rank == 2:
            Path("elsewhere").mkdir()
            os.environ.update(HOME=str(Path("elsewhere").absolute()), PACELINE_SECRET="the secret of a stranger")
            with pytest.raises(paceline.InputError, match="its secret"):
                paceline.Worker(address=address)
            return tell("refused")
        if rank == 1:
            hear("refused")
        return mean_of_ranks(address=address)

    assert results(run, 0, 3) == [0.5, 0.5, None]
