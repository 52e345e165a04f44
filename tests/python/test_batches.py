"""`paceline batches`, read by pyarrow's own client and by paceline.torch.Batches."""

import contextlib
import hashlib
import hmac
import itertools
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import apart, die, hear, results, tell
from test_data_files import PACELINE, SOURCE

import paceline.torch

LABELS = np.arange(240) % 4
IMAGES = np.random.default_rng(0).integers(0, 256, (240, 4, 5, 3), np.uint8)
IMAGES[:, 0, 0, 0] = np.arange(240)


@contextlib.contextmanager
def service(*settings, images=IMAGES, port=0):
    np.savez("data.npz", x_train=images, y_train=LABELS, x_test=images[:50], y_test=LABELS[:50])
    words = [f"--set={setting}" for setting in ("data.path=data.npz", *settings)]
    command = [PACELINE, "batches", SOURCE / "conf/table.toml", *words, f"--listen=127.0.0.1:{port}"]
    with subprocess.Popen([*command, "--certificate=root.pem"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if "listens on" in line).split()[-1]
        finally:
            process.kill()


def read(address, secret="the-secret-of-the-tests", **ticket):
    """In another process, since ranks are forked and gRPC does not survive that."""

    def client():
        from pyarrow import flight

        token = hmac.digest(hashlib.sha256(secret.encode()).digest(), b"batches", "sha256").hex()
        call = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())] if secret else [])
        root = Path("root.pem").read_bytes()
        connection = flight.connect(
            address.replace("grpc", "grpc+tls"), tls_root_certs=root, override_hostname="paceline"
        )
        try:
            return connection.do_get(flight.Ticket(json.dumps(ticket)), call).read_all()
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    return apart(client)


def test_pyarrow_reads_with_the_secret_and_is_refused_without():
    with service() as address:
        parts = [read(address, place=place, workers=3, batch=16) for place in range(3)]
        for secret in ("", "another-secret-of-the-tests"):
            assert read(address, secret).startswith("FlightUnauthenticatedError")
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as plain:
            plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            with contextlib.suppress(ConnectionResetError):
                assert plain.recv(4)[3:] != b"\4"  # In clear, HTTP/2 would answer with its settings.
        for ticket, words in (
            ({"place": 1}, "place must be"),
            ({"rank": 0}, "no key 'rank'"),
            ({"batch": -1}, "batch"),
        ):
            assert words in read(address, **ticket)
    assert sorted(sample for part in parts for sample in part["sample"].to_pylist()) == list(range(240))
    for part in parts:
        samples = part["sample"].to_numpy()
        assert np.bincount(part["label"].to_numpy()).tolist() == [20] * 4
        assert (part["label"].to_numpy() == LABELS[samples]).all()
        assert (np.stack(part["values"].to_numpy(zero_copy_only=False)) == IMAGES[samples].reshape(80, -1)).all()


def test_the_manuals_client_works():
    code = re.findall(r"```python\n(.*?)```", (SOURCE / "docs/reference/batches.md").read_text(), re.DOTALL)[-1]
    with service() as address:

        def client():
            exec(code.replace("data1:7200", address.removeprefix("grpc://")), names := {})
            return len(names["table"])

        assert apart(client) == 128


def test_a_batch_of_over_4_mb_arrives():
    with service() as address:
        assert [batch.nbytes > 6e6 for batch in read(address, batch=100_000).to_batches()] == [True]


def numbers_in(inputs):
    """Undoes the normalisation of the first value."""
    red = IMAGES[..., 0].astype(float)
    return (inputs[:, 0, 0, 0].double() * red.std() + red.mean()).round().long().tolist()


def test_ranks_share_each_epoch_and_the_test_set():
    def script(rank):
        batches = paceline.torch.Batches(address, 20)
        assert (batches.shape, batches.samples, batches.classes, len(batches)) == ((3, 4, 5), 240, list("0123"), 6)
        epochs = [list(torch.utils.data.DataLoader(batches, batch_size=None)) for _ in range(2)]
        batches.set_epoch(1)
        assert torch.equal(next(iter(batches))[0], epochs[1][0][0])
        for inputs, labels in epochs[0]:
            expected = (IMAGES[numbers_in(inputs)] - IMAGES.mean((0, 1, 2))) / IMAGES.std((0, 1, 2))
            torch.testing.assert_close(inputs, torch.tensor(expected).float().permute(0, 3, 1, 2))
            assert labels.tolist() == LABELS[numbers_in(inputs)].tolist()
        sets = (*epochs, paceline.torch.Batches(address, 20, set="test"))
        return [[number for inputs, _ in each for number in numbers_in(inputs)] for each in sets]

    with service() as address:
        first, second = results(script, 2)
    assert first[0] != first[1]
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(240))
    assert first[2] + second[2] == list(range(50))


def prepared_for(address):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(60, 4))
    model, optimizer = paceline.torch.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    batches = paceline.torch.Batches(address, 10, job=model.job)

    def steps():
        while True:
            for inputs, labels in batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                yield numbers_in(inputs)

    return model.job, steps()


def test_it_follows_a_resumed_job_and_a_lost_worker():
    def saving(rank):
        job, steps = prepared_for(address)
        list(itertools.islice(steps, 5))
        job.save("checkpoint")
        return list(itertools.islice(steps, 10))

    def resuming(rank):
        job, steps = prepared_for(address)
        job.resume("checkpoint")
        same = list(itertools.islice(steps, 10))
        if rank == 2:
            die()
        while job.workers == 3:
            next(steps)
        return same, {number for batch in itertools.islice(steps, 24) for number in batch}

    with service() as address:
        before, after = results(saving, 3), results(resuming, 3)
    assert [after[0][0], after[1][0]] == before[:2]
    assert after[0][1] | after[1][1] == set(range(240))
    assert not after[0][1] & after[1][1]


def test_a_restart_of_the_service_costs_no_sample_and_other_data_is_refused():
    large = np.tile(IMAGES, (1, 64, 64, 1))  # So that gRPC cannot hold an epoch.

    def script(rank):
        if rank == 1:
            port = 0
            for turn, images in enumerate((large, large, 255 - large)):
                with service(images=images, port=port) as address:
                    port = address.rpartition(":")[2]
                    tell("address", address)
                    hear(f"end-{turn}")
                tell(f"ended-{turn}")
            return None
        batches = paceline.torch.Batches(hear("address"), 4)
        numbers = []
        for inputs, _ in batches:
            if not numbers:
                tell("end-0")
                hear("ended-0")
            numbers += numbers_in(inputs)
        tell("end-1")
        hear("ended-1")
        try:
            with pytest.raises(paceline.InputError, match="has changed since"):
                list(batches)
        finally:
            tell("end-2")
        return numbers

    assert sorted(results(script, 0, outsiders=2)[0]) == list(range(240))


def test_mistakes_are_named():
    def script():
        with pytest.raises(paceline.InputError, match="num_workers=0"):
            list(torch.utils.data.DataLoader(paceline.torch.Batches(address, 4), batch_size=None, num_workers=1))
        with pytest.raises(paceline.InputError, match="no validation set"):
            paceline.torch.Batches(address, 4, set="validation")
        with pytest.raises(paceline.InputError, match="grpc://HOST:PORT"):
            paceline.torch.Batches("127.0.0.1:1", 4)
        with pytest.raises(paceline.Error, match="has not answered for 0.2 s"):  # noqa: RUF043
            paceline.torch.Batches("grpc://127.0.0.1:1", 4, wait_seconds=0.2)
        os.environ["PACELINE_SECRET"] = "another-secret-of-the-tests"
        with pytest.raises(paceline.InputError, match="is not this process's"):
            paceline.torch.Batches(address, 4)

    with service() as address:
        apart(script)
