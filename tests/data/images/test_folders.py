import io
import os
import pickle
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from rpe_jax import UsageError
from rpe_jax.data import load_dataset
from rpe_jax.data.images import decoding
from rpe_jax.data.images.files import Shape, decode
from rpe_jax.data.lazy import LazyRows
from tests.data.samples import write_pictures


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def white_ink(image, path):
    Image.merge("LA", (Image.new("L", image.size, 255), image)).save(path)


UNTIDY = {
    ".PNG": lambda image, path: image.convert("RGB").save(path),
    " 1.png": lambda image, path: image.convert("P").save(path),
    " 2.png": lambda image, path: image.convert("RGBA").save(path),
    " 3.png": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
    " 猫.png": turned,
    " 5.png": white_ink,
    ".TIF": lambda image, path: image.convert("CMYK").save(path),
    " 1.tiff": turned,
    " 2.tiff": lambda image, path: Image.fromarray((np.asarray(image, np.uint16) * 257).astype(">u2")).save(path),
    " 3.tiff": lambda image, path: Image.fromarray(np.asarray(image, np.float32) / 255).save(path),
    ".Bmp": lambda image, path: image.save(path),
    ".webp": lambda image, path: image.save(path, lossless=True),
    "": lambda image, path: image.save(path, "PNG"),
    ".jpg": lambda image, path: image.save(path, "PNG"),
}


def test_an_untidy_copy_of_real_digits_is_the_same_data(tmp_path):
    digits = load_dataset("mnist-5k").test
    for label, name in enumerate(("zéro", "один 1")):
        clean, untidy = tmp_path / "clean" / name, tmp_path / "untidy/wrapper" / unicodedata.normalize("NFD", name)
        clean.mkdir(parents=True)
        (untidy / ".ipynb_checkpoints").mkdir(parents=True)
        for n, (ending, save) in enumerate(UNTIDY.items()):
            image = Image.fromarray(digits.inputs[digits.labels == label][n, :, 2:26, 0])
            image.save(clean / f"{n:02}.png")
            save(image, untidy / f"{n:02}{ending}")
        for litter in (".DS_Store", "._00.png", "Thumbs.db", "desktop.ini", "notes.txt", ".ipynb_checkpoints/a.png"):
            (untidy / litter).write_bytes(b"litter")
    (tmp_path / "untidy/__MACOSX/wrapper").mkdir(parents=True)
    clean, untidy = load_dataset(tmp_path / "clean"), load_dataset(tmp_path / "untidy")
    assert (untidy.fingerprint, untidy.class_names) == (clean.fingerprint, ("zéro", "один 1"))
    assert clean.train.inputs.shape[1:] == (28, 24, 1)
    assert np.bincount(clean.test.labels).tolist() == [3, 3]


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_large_turned_jpeg_keeps_its_colours_and_comes_upright(tmp_path, mode):
    pixels = np.zeros((400, 200, 3), np.uint8)
    pixels[:200], pixels[200:] = (200, 30, 30), (30, 30, 200)
    turned(Image.fromarray(pixels).convert(mode), tmp_path / "a.jpeg")
    found, _ = decode(str(tmp_path / "a.jpeg"), Shape((8, 4), "bilinear", None))
    np.testing.assert_allclose(found[[0, -1], 0], [(200, 30, 30), (30, 30, 200)], atol=4)


def test_black_ink_lies_on_white():
    Image.fromarray(np.uint8([[[0, 0], [0, 255]]])).save(file := io.BytesIO(), "PNG")
    assert decode(file, Shape((1, 2), "bilinear", None))[0][0, :, 0].tolist() == [255, 0]


def test_mixed_sizes_get_one_that_is_stated(tmp_path, caplog):
    root = write_pictures(tmp_path / "data", {"a": 4, "b": 3, "runs/first": 1}, (300, 400))
    (root / "runs/first/metrics.jsonl").touch()
    Image.new("RGB", (10, 90), "red").save(root / "b/tall.jpg")
    with caplog.at_level("INFO", "rpe_jax"):
        assert load_dataset(root).train.inputs.shape[1:] == (56, 72, 3)
    assert "typically 300 x 400 pixels are read at 56 x 72, in colour" in caplog.text
    assert load_dataset(root, resolution="8x12").train.inputs.shape[1:] == (8, 12, 3)
    assert load_dataset(root).class_names == ("a", "b")


@pytest.mark.parametrize(
    ("splits", "sizes"),
    [
        ({"TRAIN": 10, "Val": 2, "Testing": 3}, (20, 4, 6)),
        ({"seg_train/seg_train": 10, "testset": 3}, (18, 2, 6)),
        ({"TrainingData": 10, "val2017": 2}, (18, 2, 4)),
        ({"train": 10}, (14, 2, 4)),
    ],
)
def test_splits_that_are_given_are_kept(tmp_path, splits, sizes):
    counts = {f"{split}/{name}": count for split, count in splits.items() for name in ("car", "train")}
    data = load_dataset(write_pictures(tmp_path / "data", counts))
    assert (len(data.train), len(data.validation), len(data.test)) == sizes
    for split in (data.train, data.test):
        np.testing.assert_array_equal(split.inputs.min(axis=(1, 2, 3)) >= 200, split.labels == 1)


def test_a_class_may_be_called_train_and_may_be_rare(tmp_path):
    data = load_dataset(write_pictures(tmp_path / "data", {"10": 9, "9": 1, "freight train": 9}), test_fraction=0.8)
    assert data.class_names == ("9", "10", "freight train") and set(data.train.labels) == {0, 1, 2}


def test_only_changed_files_are_decoded_again(tmp_path, monkeypatch, cache):
    root, decoded = write_pictures(tmp_path / "data", {"a": 70, "b": 5}), []
    monkeypatch.setattr(decoding, "decode", lambda path, shape: decoded.append(path) or decode(path, shape))
    first = load_dataset(root)
    assert len(decoded) == 75 and load_dataset(root).fingerprint == first.fingerprint and len(decoded) == 75

    changed, before = root / "b/001.png", (root / "b/001.png").stat()
    changed.write_bytes((root / "a/000.png").read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "a/003.png").unlink()
    second = load_dataset(root)
    assert decoded[75:] == [str(changed)] and second.fingerprint != first.fingerprint
    (pixels,) = cache.parent.glob("decoded/*/*.data")
    os.truncate(pixels, 100)
    assert load_dataset(root).fingerprint == second.fingerprint


def test_large_data_stays_on_the_disk_and_is_the_same(tmp_path, monkeypatch, cache):
    root = write_pictures(tmp_path / "data", {"a": 50, "b": 50})
    whole = load_dataset(root)
    monkeypatch.setattr("rpe_jax.data.split.LARGE_BYTES", 1000)
    lazy = pickle.loads(pickle.dumps(load_dataset(root)))
    shutil.rmtree(cache.parent)
    assert isinstance(lazy.train.inputs, LazyRows)
    assert (lazy.fingerprint, lazy.mean, lazy.std) == (whole.fingerprint, whole.mean, whole.std)
    for index in (3, slice(5, 2, -1), [[4, -1]], (slice(2), 0), (..., 0), whole.train.labels == 1):
        np.testing.assert_array_equal(lazy.train.inputs[index], whole.train.inputs[index])


def test_unreadable_pictures_are_named_and_skipped_only_on_request(tmp_path, caplog):
    root = write_pictures(tmp_path / "data", {"a": 5, "b": 5}, (40, 40))
    os.truncate(root / "a/000.png", 300)
    (root / "b/phone.HEIC").write_bytes(b"ftypheic")
    header = b"IHDR" + struct.pack(">IIBBBBB", 13_300, 13_300, 8, 0, 0, 0, 0)
    (root / "b/huge.png").write_bytes(
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    names = r"(?s)3 of 12 .*000.png: it is damaged.*huge.png: .*175,000,000 pixels.*phone.HEIC"
    for _ in ("decoded", "cached"):
        with pytest.raises(UsageError, match=names + ".*--skip-unreadable"):
            load_dataset(root)
    data = load_dataset(root, skip_unreadable=True)
    assert len(data.train) + len(data.validation) + len(data.test) == 9 and "phone.HEIC" in caplog.text


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({"": 0}, {}, "it is empty"),
        ({"": 3}, {}, "no folders for classes"),
        ({"a": 3}, {}, "only one class, 'a'"),
        ({"a": 3, "b": 3, "c": 0}, {}, "c is empty of images"),
        ({"a": 1, "b": 1}, {}, "too few examples"),
        ({"train/a": 3, "train/b": 3, "test/B": 1}, {}, "'b' and 'B' may be one or several"),
        ({"train": 3, "test": 3}, {}, "no folders for their classes"),
        ({"train/a": 3, "train/b": 3, "extra": 1}, {}, "beside them images in extra"),
        ({"val/a": 3, "valid/b": 3}, {}, "two folders for one split"),
        ({"test/a": 3, "test/b": 3}, {}, "no training examples"),
        ({"train/a": 3, "train/b": 3, "test/b": 1}, {"test_fraction": 0.5}, "test split of its own"),
        ({"a": 3, "b": 3}, {"label_column": "x"}, "--label-column does not apply to images"),
    ],
)
def test_what_cannot_be_learned_is_refused(tmp_path, counts, options, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(write_pictures(tmp_path / "data", counts), **options)


def test_a_prepared_data_set_loads_by_name(tmp_path, monkeypatch):
    pytest.importorskip("array_record")
    import tensorflow_datasets as tfds

    class Dots(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.2.0")
        url_infos = None

        def _info(self):
            features = {"picture": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=["dark", "light"])}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples(10),
                "validation": self._generate_examples(4),
                "test": self._generate_examples(2, -1),
            }

        def _generate_examples(self, count, label=None):
            for n in range(count):
                yield (
                    n,
                    {"picture": Image.new("RGB", (8, 8 + n % 3), (200 * (n % 2), n, count)), "kind": label or n % 2},
                )

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Dots(data_dir=tmp_path / "tfds", file_format="array_record").download_and_prepare(download_config=config)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    data = load_dataset("dots", validation_fraction=0)
    assert (data.name, data.class_names, len(data.train), len(data.test)) == ("dots", ("dark", "light"), 10, 4)
    np.testing.assert_array_equal(data.test.inputs[:, 0, 0, 0], 200 * data.test.labels)
    assert load_dataset("tfds:dots:1.2.0", validation_fraction=0).fingerprint == data.fingerprint
    with pytest.raises(UsageError, match="not prepared"):
        load_dataset("tfds:dots:2.0.0")


def test_a_test_split_that_is_the_training_split_is_drawn_anew(tmp_path):
    root = write_pictures(tmp_path / "pets", {"train/cat": 6, "train/dog": 6})
    (root / "test").symlink_to("train")
    assert load_dataset(root).fingerprint == load_dataset(root / "train").fingerprint


def test_a_patients_folders_are_one_subject_in_all_classes_and_splits(tmp_path):
    folders = [f"{kind}/patient{n}/visit{visit}" for kind in "ab" for n in range(8) for visit in (1, 2)]
    root = write_pictures(tmp_path / "scans/train", dict.fromkeys(folders, 1))
    with pytest.raises(UsageError, match="--group-column folder"):
        load_dataset(root)
    assert len(load_dataset(root, group_column="folder").test) == 8
    write_pictures(tmp_path / "scans/test", {"a/patient0": 2, "b/patient9": 2}, seed=1)
    with pytest.raises(UsageError, match="on two sides: 'patient0'"):
        load_dataset(tmp_path / "scans")


@pytest.mark.parametrize(
    ("picture", "mask"),
    [("{} (1).png", "{} (1)_mask.png"), ("{}.png", "{}_mask_1.png"), ("images/{}.png", "masks/{}.png")],
)
def test_masks_are_no_examples(tmp_path, picture, mask):
    clean = write_pictures(tmp_path / "clean", {"benign": 6, "with_mask": 6})
    for file in clean.glob("*/*.png"):
        for name in picture, mask:
            target = tmp_path / "scans" / file.parent.name / name.format(file.stem)
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.open(file).point(lambda level, name=name: level if name == picture else 255 * (level % 2)).save(
                target
            )
    assert load_dataset(tmp_path / "scans").fingerprint == load_dataset(clean).fingerprint


@pytest.mark.parametrize(
    ("folders", "message"),
    [(["images", "masks"], "images and their masks"), (["x/cat", "x/dog", "y/cat", "y/dog"], "the same subfolders")],
)
def test_folders_that_may_not_be_classes_are_refused(tmp_path, folders, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(write_pictures(tmp_path / "data", dict.fromkeys(folders, 6)))


@pytest.mark.parametrize("other", ["airport/north", "test_tube/glass"])
def test_a_class_whose_name_holds_a_splits_word_is_a_class(tmp_path, other):
    root = write_pictures(tmp_path / "places", {"train_station/day": 4, "train_station/night": 4, other: 8})
    assert set(load_dataset(root).class_names) == {"train_station", other.partition("/")[0]}


@pytest.mark.parametrize("name", ["photo.heic", "photo.jpg"])
def test_a_heic_picture_is_named_as_one(tmp_path, name):
    root = write_pictures(tmp_path / "pets", {"cat": 6, "dog": 6})
    (root / "cat" / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    with pytest.raises(UsageError, match=f"{name}: it is in the format HEIC, .* convert it to JPEG or PNG"):
        load_dataset(root)
