"""`paceline train` on files that NumPy, pandas and Pillow wrote. Equal samples must give equal weights, bit for bit."""

import csv
import io
import json
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

SOURCE = Path(__file__).parents[2]
PACELINE = SOURCE / "build/release/bin/paceline"
LABELS = np.repeat(np.arange(3, dtype=np.uint8), 10)


def paceline(*words, status=0):
    done = subprocess.run([PACELINE, *map(str, words)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def train(path, *settings, status=0):
    shutil.rmtree("run", ignore_errors=True)
    settings = (f"data.path={path}", "train.epochs=1", "train.batch=4", "model.hidden=8", "model.device=cpu", *settings)
    job = SOURCE / "conf/fashion-mlp.toml"
    return paceline("train", job, *(f"--set={setting}" for setting in settings), "--out=run", status=status)


def metadata_and_weights():
    model = Path("run/model.safetensors").read_bytes()
    end = 8 + int.from_bytes(model[:8], "little")
    return json.loads(model[8:end])["__metadata__"], model[end:]


def outcome(path, *settings):
    train(path, *settings)
    metadata, weights = metadata_and_weights()
    return weights, *(metadata[key] for key in ("input_shape", "input_mean", "input_std", "classes"))


def images(*shape):
    return np.random.default_rng(0).integers(0, 256, (len(LABELS), *shape), np.uint8)


def folder(name):
    Path(name).mkdir(parents=True, exist_ok=True)
    return Path(name)


def arrays(values):
    """Each form takes the place of the one before."""
    np.savez("a.npz", x=values, y=LABELS)
    yield "a.npz"
    np.savez_compressed("a.npz", np.asfortranarray(values), np.eye(3)[LABELS])
    yield "a.npz"
    for kind in (">f4", "<f8", *(["<f2", ">i8", "<u2"] if values.dtype == np.uint8 else [])):
        for order in "CF":
            np.save(folder("npy") / "X.npy", np.asarray(values, kind, order))
            np.save("npy/y.npy", LABELS.astype(kind if order == "C" else ">U3"))
            yield "npy"
    code, big = (8, values) if values.dtype == np.uint8 else (13, values.astype(">f4"))
    header = struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape)
    (folder("idx") / "images.idx").write_bytes(header + big.tobytes())
    Path("idx/labels.idx").write_bytes(struct.pack(">2I", 0x801, len(LABELS)) + LABELS.tobytes())
    yield "idx"


def tables(values):
    rows = values.reshape(len(values), -1)
    frame = pd.DataFrame(rows).assign(label=LABELS)
    for name, how in (
        ("a.csv", {}),
        ("a.csv.gz", {"index": False}),
        ("a.tsv", {"sep": "\t", "encoding": "utf-16"}),
        ("a.csv", {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n", "index": False}),
        ("a.csv", {"quoting": csv.QUOTE_ALL}),
    ):
        frame.to_csv(name, **how)
        yield name
    lines = (" ".join(f"{at}:{value}" for at, value in enumerate(row, 1) if value) for row in rows)
    Path("a.txt").write_text("".join(f"{label} {line}\n" for label, line in zip(LABELS, lines, strict=True)))
    yield "a.txt"


def pictures(values, extension="png", mode=None):
    shutil.rmtree("pictures", ignore_errors=True)
    for at, (pixels, label) in enumerate(zip(values, LABELS, strict=True)):
        Image.fromarray(pixels).convert(mode).save(folder(f"pictures/{label}") / f"{at:02}.{extension}")
    return "pictures"


def test_grey_images_are_the_same_in_every_format():
    values = images(8, 8)
    expected = outcome(pictures(values))
    assert json.loads(expected[1]) == [1, 8, 8]
    assert outcome(pictures(values, mode="LA")) == expected
    assert outcome(pictures(values.astype(np.uint16) * 257)) == expected
    for forms in (arrays(values), tables(values)):
        for path in forms:
            assert outcome(path) == expected, path


def test_colour_images_are_the_same_in_every_format():
    values = images(32, 32, 3)
    expected = outcome(pictures(values))
    assert outcome(pictures(values, mode="RGBA")) == expected
    planes = values.transpose(0, 3, 1, 2)
    for path in arrays(planes):
        assert outcome(path) == expected, path
    for name, labels in (("ten/data_batch_1.bin", [LABELS]), ("hundred/train.bin", [LABELS * 0 + 7, LABELS])):
        np.column_stack([*labels, planes.reshape(len(planes), -1)]).tofile(folder(Path(name).parent) / Path(name).name)
        assert outcome(Path(name).parent) == expected, name
    assert outcome(next(tables(values)), "data.shape=[32,32,3]") == expected


def test_a_table_of_floats_is_the_same_in_every_format():
    values = np.random.default_rng(0).normal(size=(len(LABELS), 5)).astype(np.float32)
    assert len({outcome(path) for forms in (arrays(values), tables(values)) for path in forms}) == 1


@pytest.mark.parametrize(("extension", "mode"), [("JPG", "RGB"), ("jpeg", "L"), ("png", "P")])
def test_lossy_pictures_are_decoded_as_pillow_does(extension, mode):
    files = sorted(Path(pictures(images(9, 12, 3), extension, mode)).glob("*/*"))
    np.savez("a.npz", x=[np.array(Image.open(file).convert(mode.replace("P", "RGB"))) for file in files], y=LABELS)
    assert outcome("pictures") == outcome("a.npz")


def as_pillow_reads(folder, mode="RGB"):
    files = sorted(Path(folder).glob("*/*"))
    np.savez("a.npz", x=[np.array(ImageOps.exif_transpose(Image.open(file)).convert(mode)) for file in files], y=LABELS)
    return outcome("a.npz")


def resaved(folder, how):
    for at, file in enumerate(sorted(Path(folder).glob("*/*"))):
        picture = Image.open(io.BytesIO(file.read_bytes()))
        how(picture, file, at)
    return folder


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_pictures_are_turned_as_their_exif_says(extension):
    def turn(picture, file, at):
        exif = Image.Exif()
        exif[0x112] = 1 + at % 8
        exif.endian = "<>"[at % 3 == 0]
        (picture.transpose(Image.Transpose.TRANSPOSE) if at % 8 >= 4 else picture).save(file, exif=exif)

    assert outcome(resaved(pictures(images(9, 12, 3), extension), turn)) == as_pillow_reads("pictures")


def test_cmyk_and_harmless_warnings():
    def with_black(picture, file, at):
        inks = np.random.default_rng(at).integers(0, 256, (9, 12, 4), np.uint8)
        Image.frombytes("CMYK", picture.size, inks.tobytes()).save(file)

    assert outcome(resaved(pictures(images(9, 12, 3), "jpg"), with_black)) == as_pillow_reads("pictures")
    expected = outcome(pictures(images(9, 12, 3), "jpg"))
    for name, change in {
        "0/00": lambda whole: whole.replace(b"\xff\xdb", b"stray\xff\xdb", 1),
        "0/01": lambda whole: whole.replace(b"JFIF\0\1", b"JFIF\0\7"),
        "0/02": lambda whole: whole[:-2],
    }.items():
        Path(f"pictures/{name}.jpg").write_bytes(change(Path(f"pictures/{name}.jpg").read_bytes()))
    assert outcome("pictures") == expected
    Path("pictures/0/00.jpg").write_bytes(Path("pictures/0/00.jpg").read_bytes()[:-30])
    assert "00.jpg is not a whole" in train("pictures", status=2).stderr


def test_png_values_are_pillows_whatever_its_gamma_or_depth():
    def write(_, file, at):
        depth, kind, channels = [(8, 2, 3), (16, 2, 3), (16, 6, 4), (4, 0, 1), (1, 0, 1), (8, 4, 2)][at % 6]
        rows = np.random.default_rng(at).integers(0, 256, (9, 1 + channels * depth), np.uint8)
        rows[:, 0] = 0  # No filter.
        chunks = [b"IHDR" + struct.pack(">2I5B", 8, 9, depth, kind, 0, 0, 0), b"gAMA" + struct.pack(">I", 100_000)]
        chunks += [b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
        framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
        file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))

    assert outcome(resaved(pictures(images(9, 8, 3)), write)) == as_pillow_reads("pictures")


def test_unix_times_keep_their_precision_in_every_format():
    values = np.column_stack([1_700_000_000 + 10.0 * LABELS + np.arange(len(LABELS)) % 3, images()])
    np.savez("a.npz", x=values, y=LABELS)
    expected = outcome("a.npz")
    assert [json.loads(expected[at])[0] for at in (2, 3)] == pytest.approx([1_700_000_011, 8.2], abs=0.5)
    assert {outcome(path) for path in tables(values)} == {expected}


def test_a_saved_model_computes_what_its_metadata_says():
    values = images(5, 6, 3)
    train(pictures(values))
    metadata, weights = metadata_and_weights()
    mean, deviation = (np.array(json.loads(metadata[key])) for key in ("input_mean", "input_std"))
    inputs = ((values / float(metadata["input_scale"]) - mean) / deviation).transpose(0, 3, 1, 2).reshape(30, -1)
    first, bias, second, last = np.split(np.frombuffer(weights, np.float32), np.cumsum([8 * 90, 8, 3 * 8]))
    odds = np.exp(np.maximum(inputs @ first.reshape(8, -1).T + bias, 0) @ second.reshape(3, -1).T + last)
    paceline("predict", "run", "pictures", "--out=answers.csv")
    answers = pd.read_csv("answers.csv")
    assert answers["sample"][29] == "2/29.png"
    assert list(answers["prediction"]) == list(odds.argmax(1))
    assert np.allclose(answers["probability"], odds.max(1) / odds.sum(1), atol=1e-5)


def test_pictures_of_another_size_are_scaled_and_reported():
    values = images(8, 8)
    expected = outcome(pictures(values))
    Image.fromarray(values[0].repeat(3, 0).repeat(2, 1)).save("pictures/0/00.png")
    assert "1 of 30 images, such as " in train("pictures").stdout
    assert outcome("pictures") == expected


@pytest.mark.parametrize("extension", ["png", "jpg"])
def test_a_corrupt_picture_is_named(extension):
    file = Path(pictures(images(32, 32), extension), f"1/15.{extension}")
    whole = file.read_bytes()
    for damaged in (whole[:-100], whole[:30], b"", b"<html>"):
        file.write_bytes(damaged)
        assert f"{file} is not a whole PNG or JPEG image" in train("pictures", status=2).stderr


def test_faulty_arrays_are_named():
    values = images(4).astype(float)
    np.save(folder("npy") / "y.npy", LABELS)
    np.save("npy/x.npy", values)
    Path("npy/x.npy").write_bytes(Path("npy/x.npy").read_bytes()[:-40])
    assert "x.npy is truncated: its header promises 30 rows, but it holds 28" in train("npy", status=2).stderr
    np.save("npy/x.npy", values.astype(object))
    assert "x.npy has the type '|O'" in train("npy", status=2).stderr
    values[17, 2] = np.nan
    np.savez("a.npz", x=values, y=LABELS)
    assert "a.npz:x.npy, row 17 (from 0): value 2 is nan" in train("a.npz", status=2).stderr
    Path("a.npz").write_bytes(Path("a.npz").read_bytes()[:-40])
    assert "a.npz is truncated" in train("a.npz", status=2).stderr
    np.arange(4000, dtype=np.uint8).tofile("data_batch_1.bin")
    assert "data_batch_1.bin is truncated" in train("data_batch_1.bin", status=2).stderr
