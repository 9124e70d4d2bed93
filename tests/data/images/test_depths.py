"""Pictures of 16 bits, and files with several frames."""

import dataclasses
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rpe_jax import UsageError
from rpe_jax.data import Dataset, data_to_predict, data_to_score, load_dataset
from rpe_jax.data.images.files import Shape, decode
from rpe_jax.data.loading import load_again
from tests.data.samples import write_pictures
from tests.data.trained import trained_on


def write_png(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, channels = values.shape
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_tiff(path, values, order, deflate):
    height, width, channels = values.shape
    strip = values.astype(f"{order}u2").tobytes()
    if deflate:
        strip = zlib.compress(strip)
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: channels}
    tags |= {278: height, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    path.write_bytes(start + entries + bytes(4) + strip)


def write_scans(root, channels=1):
    """12 bits in 16. The test split is brighter than the training split."""
    rng = np.random.default_rng(0)
    scans = {}
    for split, high in {"train": 3000, "test": 4096}.items():
        scans[split] = rng.integers(1000, high, (8, 8, 8, channels))
        for index, values in enumerate(scans[split]):
            folder = root / split / "ab"[index // 4]
            folder.mkdir(parents=True, exist_ok=True)
            write_png(folder / f"{index}.png", values)
    return scans


WRITERS = {
    "png": write_png,
    "png with alpha": lambda path, values: write_png(path, np.dstack([values, np.full((4, 6), 65535)])),
    "ppm": lambda path, values: path.write_bytes(b"P6 6 4 65535\n" + values.astype(">u2").tobytes()),
    "tiff": lambda path, values: write_tiff(path, values, "<", False),
    "big-endian tiff": lambda path, values: write_tiff(path, values, ">", False),
    "deflated tiff": lambda path, values: write_tiff(path, values, ">", True),
}


@pytest.mark.parametrize(
    ("kind", "channels"), [("png", 1), ("png with alpha", 1), *((kind, 3) for kind in WRITERS)], ids=str
)
def test_all_sixteen_bits_are_read(kind, channels, tmp_path):
    values = np.random.default_rng(0).integers(0, 65536, (4, 6, channels))
    WRITERS[kind](tmp_path / "scan", values)
    pixels, _ = decode(str(tmp_path / "scan"), Shape((4, 6), "bilinear", None, np.uint16))
    np.testing.assert_array_equal(pixels, np.broadcast_to(values, pixels.shape))


@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_keep_their_levels_and_only_the_training_split_scales_them(channels, tmp_path):
    scans = write_scans(tmp_path / "scans", channels)
    data = load_dataset(tmp_path / "scans", validation_fraction=0, resolution=8)
    np.testing.assert_array_equal(data.test.inputs, scans["test"])
    np.testing.assert_allclose(data.mean, scans["train"].mean(axis=(0, 1, 2)))
    run = trained_on(data, 0)
    exported = run.schema.export_steps()
    assert (exported["bit_depth"], exported["span"]) == (16, (scans["train"].min(), scans["train"].max()))
    (new,) = data_to_predict(run, tmp_path / "scans/test/a/0.png")
    np.testing.assert_array_equal(new.split.inputs, scans["test"][:1])
    assert data_to_score(run).fingerprint == data.fingerprint


def test_a_run_of_revision_1_reads_old_and_new_scans_as_bytes(tmp_path):
    scans = write_scans(tmp_path / "scans")
    schema = load_dataset(tmp_path / "scans", resolution=8).reading
    schema = dataclasses.replace(schema, revision=1, bit_depth=None, floats=False)
    data = load_again(schema, tmp_path / "scans", None, 0.1)
    np.testing.assert_array_equal(data.test.inputs, np.rint(scans["test"] / 257))
    (new,) = data_to_predict(trained_on(data), tmp_path / "scans/test")
    np.testing.assert_array_equal(new.split.inputs, data.test.inputs)


def test_pictures_on_another_scale_are_refused(tmp_path):
    write_scans(tmp_path / "scans")
    write_png(tmp_path / "bright.png", np.full((8, 8, 1), 60_000))
    pets = write_pictures(tmp_path / "pets", {"cat": 6, "dog": 6})
    on_scans, on_pets = trained_on(load_dataset(tmp_path / "scans")), trained_on(load_dataset(pets))
    for run, path, message in [
        (on_scans, pets, "it has 8 bits a channel"),
        (on_scans, tmp_path / "bright.png", "trained on values from"),
        (on_pets, tmp_path / "scans", "nearly black"),
    ]:
        with pytest.raises(UsageError, match=message):
            data_to_predict(run, path)
    write_png(pets / "cat/scan.png", np.full((8, 8, 3), 4000))
    with pytest.raises(UsageError, match=r"scan\.png.*one bit depth"):
        load_dataset(pets)


def test_a_stack_of_pages_is_not_taken_for_its_first(tmp_path):
    def examples(data):
        return len(data.train) + len(data.validation) + len(data.test)

    pets = write_pictures(tmp_path / "pets", {"cat": 6, "dog": 6})
    page = Image.new("L", (8, 8), 90)
    page.save(pets / "cat/preview.tif", save_all=True, append_images=[page.resize((4, 4))])
    Image.new("L", (8, 8), 70).save(pets / "cat/stack.tif", save_all=True, append_images=[page])
    with pytest.raises(UsageError, match=r"(?s)1 of 14 .*stack\.tif: it has several frames.*--skip-unreadable"):
        load_dataset(pets)
    data = load_dataset(pets, skip_unreadable=True)
    assert examples(data) == 13
    assert examples(load_again(dataclasses.replace(data.reading, revision=1), pets, None, 0.1)) == 14


def test_arrays_that_may_be_series_are_images_only_on_request(tmp_path):
    inputs, labels = np.random.default_rng(0).normal(size=(20, 200, 6)), np.arange(20) % 2
    np.savez(tmp_path / "ecg.npz", x=inputs, y=labels)
    with pytest.raises(UsageError, match=r"200 x 6 pixels.*positions.*--channel-axis last"):
        load_dataset(tmp_path / "ecg.npz")
    data = load_dataset(tmp_path / "ecg.npz", channel_axis="last")
    assert data.fingerprint == Dataset.from_arrays(inputs[..., None], labels).fingerprint
    earlier = dataclasses.replace(data.reading, revision=1).resolved(channel_axis=None)
    assert load_again(earlier, tmp_path / "ecg.npz", None, 0.1).fingerprint == data.fingerprint
