"""A script with the variables of a Kubernetes pod. tests/processes/test_kubernetes.py has real pods."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import PATIENCE_S, wait_for

sys.path.append(str(Path(__file__).parents[1] / "processes"))
from rig import BUILD, free_port
from scraping import metrics_at

SCRIPT = """
import os, sys, time, torch, paceline.torch
from pathlib import Path

network = torch.nn.Linear(4000, 2)
model, optimizer = paceline.torch.prepare(network, torch.optim.Adam(network.parameters()), metrics=sys.argv[1])
job = model.job
job.resume("checkpoint")
print(job.rank, job.steps, flush=True)
while not job.average(Path("end").exists()):
    optimizer.zero_grad()
    model(torch.ones(4, 4000)).square().mean().backward()
    optimizer.step()
    time.sleep(0.01)
    if "saves" in sys.argv and job.average(job.asked_to_stop):
        job.save("checkpoint")
        sys.exit(143)
print(job.workers, job.steps, network.weight.double().sum().item())
"""


class Pods:
    def __init__(self, cleanups):
        self.cleanups, self.port, self.metrics = cleanups, free_port(3), f"127.0.0.1:{free_port()}"
        for index in range(3):
            Path(f"job-{index}.test").write_text("127.0.0.1")

    def start(self, index, *arguments):
        variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": index, "WORLD_SIZE": 3}
        variables |= {"MASTER_ADDR": "job-0.test", "PACELINE_POD_PORT": self.port, "RESOLVER_FOLDER": Path.cwd()}
        variables |= {"LD_PRELOAD": BUILD / "tests/libmock_resolver.so"}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, "-c", SCRIPT, self.metrics, *arguments]
        pod = self.cleanups.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        self.cleanups.callback(pod.kill)
        return pod

    def await_whole(self):
        def is_whole(now):
            members = [now.get(f'members{{role="{role}"}}') for role in ("worker", "shard")]
            return members == [3, 3] and now["partitions_without_backup"] == 0 and "samples_total" in now and now

        return wait_for(lambda: is_whole(metrics_at(self.metrics)))


@pytest.fixture
def cluster():
    with contextlib.ExitStack() as cleanups:
        yield Pods(cleanups)


def test_the_first_pod_is_replaced_and_then_all_save_and_resume(cluster):
    pods = [cluster.start(index, "saves") for index in range(3)]
    assert [pod.stdout.readline() for pod in pods] == ["0 0\n", "1 0\n", "2 0\n"]
    cluster.await_whole()
    pods[0].terminate()
    assert pods[0].wait(PATIENCE_S) == 143
    assert not Path("checkpoint").exists()
    pods[0] = cluster.start(0, "saves")
    rank, steps = map(int, pods[0].stdout.readline().split())
    assert rank == 3
    assert steps > 0
    now = cluster.await_whole()
    assert now['failovers_total{role="coordinator"}'] == 1
    assert now["samples_total"] == pytest.approx(4 * 2.5 * steps, rel=0.5)

    for pod in pods:
        pod.terminate()
    assert [pod.wait(PATIENCE_S) for pod in pods] == [143] * 3
    pods = [cluster.start(index) for index in range(3)]
    assert all(int(pod.stdout.readline().split()[1]) > steps for pod in pods)

    cluster.await_whole()
    pods[1].terminate()  # A script that never asks goes at once.
    assert pods[1].wait(PATIENCE_S) == 143
    Path("end").touch()
    first, last = (pods[index].communicate(timeout=PATIENCE_S)[0].split() for index in (0, 2))
    assert first[1:] == last[1:]
    assert pods[0].returncode == pods[2].returncode == 0
