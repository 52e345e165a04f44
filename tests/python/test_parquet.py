"""Parquet and Arrow files from pandas and pyarrow must give the bits of the same table in CSV."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from test_data_files import PACELINE, SOURCE, folder, outcome, paceline, train

ROWS = 90


def frame():
    random = np.random.default_rng(0)
    gaps = random.random(ROWS) < 0.2
    return pd.DataFrame(
        {
            "double": np.where(gaps, np.nan, random.normal(size=ROWS) * 1e-7),
            "single": (random.random(ROWS) + 4000).astype(np.float32),
            "whole": pd.array(np.where(gaps[::-1], None, random.integers(-50, 50, ROWS)), "Int16"),
            "seconds": random.integers(0, 9999, ROWS) + 1_700_000_000,
            "flag": random.random(ROWS) < 0.5,
            "town": pd.Categorical(
                random.choice(["Oslo", " São Paulo", 'a,"b"', None], ROWS), ['a,"b"', "Oslo", " São Paulo"]
            ),
            "day": pd.to_datetime(random.choice(["2024-01-31", "2024-02-29"], ROWS)),
            "name": [f"customer {row}" for row in range(ROWS)],
            "label": np.repeat(["cat", "dog", "owl & co"], ROWS // 3),
        }
    )


def outcome_of_csv(table, *settings, index=False):
    table.to_csv("a.csv", index=index)
    return outcome("a.csv", *settings)


def error_of(path, *settings):
    return train(path, *settings, status=2).stderr


def test_single_files():
    expected = outcome_of_csv(frame())
    table = pa.Table.from_pandas(frame())
    frame().to_parquet("pandas.parquet")
    frame().to_parquet("pandas.parquet.gzip", compression="gzip")
    pq.write_table(table, "groups.PARQUET", row_group_size=7, compression="zstd", use_deprecated_int96_timestamps=True)
    pyarrow.feather.write_feather(table, "a.feather", chunksize=11)
    with pa.ipc.new_stream("stream.arrow", table.schema) as stream:
        stream.write_table(table, 50)
    for path in ("pandas.parquet", "pandas.parquet.gzip", "groups.PARQUET", "a.feather", "stream.arrow"):
        assert outcome(path) == expected, path
    assert paceline("predict", "run", "pandas.parquet").stdout == paceline("predict", "run", "a.csv").stdout


def test_pandas_index_columns():
    shuffled = frame().sample(frac=1, random_state=0)
    for table in (shuffled, shuffled.set_index("seconds"), shuffled.set_index(["town", "flag"], append=True)):
        table.to_parquet("a.parquet")
        assert outcome("a.parquet") == outcome_of_csv(table, index=True)


def test_folders_of_parts_and_of_partitions():
    expected = outcome_of_csv(frame())
    table = pa.Table.from_pandas(frame())
    for names in ("part-0000{}-c000.snappy.parquet", "train-0000{}-of-00003.parquet"):
        parts = folder(names[:5])
        for number, (start, count) in enumerate(((0, 0), (0, 40), (40, 50))):
            pq.write_table(table.slice(start, count), parts / names.format(number))
        (parts / "_SUCCESS").touch()
        (parts / ".part-00000.crc").write_bytes(b"crc")
        assert outcome(parts) == expected
    pq.write_to_dataset(table, "partitions", partition_cols=["label"])
    assert outcome("partitions") == expected

    pq.write_table(table.append_column("new", table["flag"]), parts / "train-00002-of-00003.parquet")
    assert "has 10 columns, but" in error_of(parts)
    (parts / "train-00002-of-00003.parquet").unlink()
    assert "is one of 3 files, but its folder has 2" in error_of(parts)


@pytest.mark.parametrize(
    ("added", "path", "words"),
    [
        ("more.parquet", "", "more.parquet lies among the partitions"),
        ("test.csv", "", "test.csv lies among"),
        ("extra/part-0.parquet", "", "extra lies among"),
        ("y=2/out.parquet/part-0.parquet", "", "out.parquet lies among"),
        ("y=3/part-0.csv", "", "part-0.csv lies among"),
        ("y=2/test.parquet", "", "test.parquet is not"),
        ("y=test/part-0.parquet", "", "y=test/part-0.parquet is not"),
        ("y=2/_temporary/0", "", "y=2 is still being written"),
        ("y=2/_started_7", "", "y=2 is still being written"),
        ("y=2/_committed_7", "", "y=2 has a log"),
        ("_delta_log/0.json", "", "Delta Lake"),
        ("_delta_log/0.json", "y=1", "Delta Lake"),
        ("metadata/v1.metadata.json", "", "Iceberg"),
    ],
)
def test_a_folder_whose_files_are_not_just_the_table_is_refused(added, path, words):
    for name in ("y=1/train.parquet", "y=2/train.parquet", added):
        file = folder(Path("table", name).parent) / Path(name).name
        frame().to_parquet(file) if name.endswith(".parquet") else file.write_text('{"removed": ["train.parquet"]}')
    assert words in error_of(Path("table", path))


def test_partitions_beside_a_training_file_are_not_its_table():
    frame().to_csv(folder("data") / "train.csv", index=False)
    frame()[:40].to_parquet(folder("data/lr=0.1") / "predictions.parquet")
    output = train("data").stdout
    assert "predictions.parquet is not used" in output
    assert f"of the {ROWS} samples" in output


def test_lists_and_structs():
    values = np.random.default_rng(0).random((ROWS, 6)).astype(np.float32)
    values[0], values[5, 2] = np.nan, np.nan
    labels = np.arange(ROWS) % 3
    expected = outcome_of_csv(pd.DataFrame(values, columns=list("abcdef")).assign(label=labels))
    rows = [None, *([None if np.isnan(value) else value for value in row] for row in values[1:].tolist())]
    single = pa.float32()
    for column in (
        pa.array(rows, pa.list_(single)),
        pa.array(rows, pa.large_list(single)),
        pa.array([[None] * 6, *rows[1:]], pa.list_(single, 6)),
        pa.array([row and [row[:3], row[3:]] for row in rows], pa.list_(pa.list_(single))),
        pa.array([row and (row[0], row[1:]) for row in rows], pa.struct({"first": single, "rest": pa.list_(single)})),
        pa.FixedShapeTensorArray.from_numpy_ndarray(values.reshape(ROWS, 2, 3)),
    ):
        table = pa.table({"x": column, "label": labels})
        pq.write_table(table, "a.parquet", row_group_size=20)
        with pa.ipc.new_file("a.arrow", table.schema) as file:
            file.write_table(table, 1)
        assert outcome("a.parquet") == outcome("a.arrow") == expected, column.type


def test_columns_that_are_no_inputs_must_be_ignored():
    table = pa.Table.from_pandas(frame())
    expected = outcome_of_csv(frame())
    for column, words in (
        (
            [["a"] * (1 + row // 10) for row in range(ROWS)],
            "row 11: column 'other' has 2 values, but an earlier row has 1",
        ),
        ([{"type size indices values": b"\xff"}] * ROWS, "row 1: column 'other.type size indices values' holds"),
        ([b"\xff\xd8"] * ROWS, "row 1: column 'other' holds binary"),
        (pa.array([{"a": 1}] * ROWS, pa.map_(pa.string(), pa.int8())), "row 1: column 'other' holds map"),
    ):
        pq.write_table(table.append_column("other", [column]), "a.parquet")
        assert f"a.parquet, {words}" in error_of("a.parquet")
        assert outcome("a.parquet", "data.ignore=other") == expected
        assert paceline("predict", "run", "a.parquet").stdout == paceline("predict", "run", "a.csv").stdout


def test_a_damaged_file_is_refused_by_name():
    table = pa.Table.from_pandas(frame())
    pq.write_table(table, "whole.parquet", write_page_checksum=True, compression="none")
    pyarrow.feather.write_feather(table, "whole.feather")
    with pa.ipc.new_stream("whole.arrow", table.schema) as stream:
        stream.write_table(table, 50)
    parquet, feather, stream = (Path(f"whole.{kind}").read_bytes() for kind in ("parquet", "feather", "arrow"))
    for name, content in (
        ("cut.parquet", parquet[: len(parquet) // 2]),
        ("changed.parquet", parquet.replace(b"customer 41", b"customer 14")),
        ("footer.parquet", parquet[:-200] + bytes(192) + parquet[-8:-7] + b"\0\0\1PAR1"),
        ("empty.parquet", b""),
        ("text.parquet", b"a,label\n1,2\n"),
        ("cut.feather", feather[:-20]),
        ("cut.arrow", stream[:-8]),
    ):
        Path(name).write_bytes(content)
        assert f"{name} is damaged" in (error := error_of(name))
        assert len(error.splitlines()) == 1
    pq.write_table(table.slice(0, 0), "none.parquet")
    assert "none.parquet is empty" in error_of("none.parquet")


@pytest.mark.parametrize(("job", "label"), [("mf-planted", "rating"), ("lasso-planted", "target")])
def test_the_workloads_read_it_too(job, label):
    rows = np.arange(400)
    table = pd.DataFrame({"user": rows // 20, "item": rows % 20, label: np.sin(rows)})
    table.to_csv("a.csv", index=False)
    table.to_parquet("a.parquet")
    for kind in ("csv", "parquet"):
        settings = (f"data.path=a.{kind}", "train.epochs=2", "consistency.mode=bsp", "cluster.workers=1")
        paceline("train", SOURCE / f"conf/{job}.toml", *(f"--set={each}" for each in settings), f"--out={kind}")
    assert Path("csv/model.safetensors").read_bytes() == Path("parquet/model.safetensors").read_bytes()


def test_memory_does_not_grow_with_the_row_groups(monkeypatch):
    def peak_bytes(groups):
        random = np.random.default_rng(0)
        with pq.ParquetWriter(
            "a.parquet", pa.schema({"x": pa.int8(), "text": pa.string(), "label": pa.int8()})
        ) as file:
            for _ in range(groups):
                texts = [random.bytes(2048).hex() for _ in range(1000)]
                file.write_table(pa.table([np.arange(1000) % 7, texts, np.arange(1000) % 2], schema=file.schema))
        # A child of this process would start with its peak.
        command = [PACELINE, "split", SOURCE / "conf/table.toml", "--set=data.path=a.parquet", "--set=data.ignore=text"]
        script = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
        output = subprocess.check_output([sys.executable, "-c", script, *command], text=True)
        assert f"dealt {800 * groups} samples" in output
        return 1024 * int(output.split()[-1])

    monkeypatch.setenv("PACELINE_CACHE", "cache")
    assert peak_bytes(50) - peak_bytes(5) < 45 * 4e6 / 4
