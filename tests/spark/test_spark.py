"""On a real Spark. `make test-spark` runs this."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import script
import torch
from pyspark import cloudpickle
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

import paceline
import paceline.spark

sys.path.append(str(Path(__file__).parents[1] / "python"))
from test_batches import service
from test_data_files import SOURCE, outcome

cloudpickle.register_pickle_by_value(script)
cloudpickle.register_pickle_by_value(sys.modules[__name__])
LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1", "spark.ui.enabled": "false"}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("spark")
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(HOME=str(scratch), PACELINE_SECRET="the-secret-of-the-driver")
    logs = {"spark.eventLog.enabled": "true", "spark.eventLog.dir": str(scratch), "spark.eventLog.compress": "false"}
    with SparkSession.builder.master("local[3]").config(map=LOOPBACK | logs).getOrCreate() as session:
        yield session


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_function_reaches_the_weights_that_it_does_under_torchrun(spark):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=3", script.__file__, "weights"], check=True, timeout=300)
    expected = [torch.load(f"weights-{rank}") for rank in range(3)]

    def with_a_group():
        torch.distributed.init_process_group("gloo")
        return script.train()

    for function in (script.train, with_a_group, with_a_group, script.train):  # Spark uses its processes again.
        torch.testing.assert_close(paceline.spark.run(function, workers=3), expected, rtol=0, atol=0)


def test_results_come_by_rank_and_each_row_goes_to_one_worker(spark):
    def function(rows):
        with paceline.Worker() as worker:
            worker.all_reduce(mean := np.array([worker.rank], np.float32))
            return worker.rank, mean[0], rows["id"].to_pylist(), bytes(20_000_000 * worker.rank)

    ranks, means, shares, large = zip(*paceline.spark.run(function, 3, data=spark.range(1000)), strict=True)
    assert (ranks, means) == ((0, 1, 2), (1, 1, 1))
    assert sorted(row for share in shares for row in share) == list(range(1000))
    assert max(map(len, shares)) < 340
    assert [len(each) for each in large] == [0, 20_000_000, 40_000_000]
    with pytest.raises(paceline.InputError, match="has no rows"):
        paceline.spark.run(len, 3, data=spark.range(1))


def test_each_job_has_a_new_secret_that_spark_never_sees(spark):
    first, second = (set(paceline.spark.run(lambda: os.environ["PACELINE_SECRET"], 3)) for _ in range(2))
    assert len(first) == len(second) == 1
    assert len(first | second | {os.environ["PACELINE_SECRET"]}) == 3
    left = spark.sparkContext.parallelize(range(3), 3).map(lambda _: (os.environ["PACELINE_SECRET"], os.getenv("RANK")))
    assert set(left.collect()) == {(os.environ["PACELINE_SECRET"], None)}

    # All that rank 0 says to a rank 1 with the same key.
    said = []

    def gather(text):
        said.append(text)
        return [text, said[0]] if len(said) == 1 else [text]

    secret = paceline.spark._agree_on_secret(0, gather)
    assert len(secret) == 64
    assert secret not in "".join(said)


def test_a_function_reads_the_batch_service_with_the_executors_secret(spark):
    with service() as address:
        assert paceline.spark.run(lambda: len(list(paceline.torch.Batches(address, 20))), 3) == [4, 4, 4]


def test_a_workers_exception_comes_to_the_driver(spark):
    class OwnError(ValueError):
        pass

    def function():
        torch.distributed.init_process_group("gloo")
        if torch.distributed.get_rank() == 1:
            raise OwnError(f"the loss is NaN; record {32 * '0'}: AAAA")  # As if it quoted the data.
        torch.distributed.barrier()

    with pytest.raises(OwnError, match="the loss is NaN") as raised:
        paceline.spark.run(function, 3)
    assert re.search(r"On worker 1:.*in function", raised.value.__notes__[0], re.DOTALL)
    assert paceline.spark.run(lambda: os.environ["RANK"], 3) == ["0", "1", "2"]


def test_too_few_slots_is_an_error_with_both_numbers(spark):
    with pytest.raises(paceline.InputError, match="the job has 4 workers, but Spark has slots for 3"):
        paceline.spark.run(time.time, workers=4)
    assert spark.sparkContext.statusTracker().getActiveJobsIds() == []


def test_sparks_parquet_gives_the_bits_of_the_csv(spark):
    random = np.random.default_rng(0)
    values = random.random((90, 6)).round(3) * (random.random((90, 6)) < 0.6)
    towns, labels = random.choice(["Oslo", "Lima", None], 90).tolist(), np.repeat(["a=b", "cat", "dog"], 30).tolist()
    pd.DataFrame(values, columns=list("abcdef")).assign(town=towns, label=labels).to_csv("a.csv", index=False)
    expected = outcome("a.csv")

    def vector(row, number):
        return Vectors.dense(row) if number % 2 else Vectors.sparse(4, {at: x for at, x in enumerate(row) if x})

    rows = [(row[:2], vector(row[2:], at), towns[at], labels[at]) for at, row in enumerate(values.tolist())]
    frame = spark.createDataFrame([(*rows[0][:3], None)] * 45 + rows, ["pair", "features", "town", "label"])
    frame = frame.where("label is not null")  # So the first part is empty.
    frame.write.parquet(str(Path("parts").absolute()))
    frame.coalesce(1).write.partitionBy("label").parquet(str(Path("partitions").absolute()))
    assert len(list(Path("parts").glob("part-*"))) == 3
    assert outcome("parts") == outcome("partitions") == expected


def test_the_example(spark):
    settings = [f"--conf={name}={value}" for name, value in LOOPBACK.items()]
    submit = Path(sys.executable).with_name("spark-submit")
    path = f"{submit.parent}:{os.environ['PATH']}"
    command = [submit, "--master", "local[3]", *settings, SOURCE / "examples/spark_digits.py"]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert float(re.search(r"test accuracy (.*)%", done.stdout)[1]) > 93
