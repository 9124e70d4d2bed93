import gzip
import os
import pickle

import numpy as np
import pytest

from rpe_jax._errors import UsageError
from rpe_jax.data import load_dataset
from rpe_jax.data.builtin import published
from tests.data.files import assert_holds, examples, tar_bytes, write_cifar

UNPACKED, ARCHIVE = "cifar-10-batches-bin", "cifar-10-binary.tar.gz"


def load(data_dir):
    return load_dataset("cifar10", data_dir=data_dir, validation_fraction=0)


@pytest.mark.parametrize("layout", ["unpacked", "flat", "tar.gz", "tar"])
def test_files_are_read_as_written(tmp_path, layout):
    folder = tmp_path / "cifar10"
    written = write_cifar(folder, train=23, packed=layout.startswith("tar"))
    if layout == "flat":
        for path in list((folder / UNPACKED).iterdir()):
            path.rename(folder / path.name)
    if layout == "tar":
        (folder / "cifar-10-binary.tar").write_bytes(gzip.decompress((folder / ARCHIVE).read_bytes()))
        (folder / ARCHIVE).unlink()
    assert_holds(load(tmp_path), written)


def test_record_is_a_label_and_three_planes_of_rows(tmp_path):
    write_cifar(tmp_path / "cifar10")
    record = bytearray(3073)
    record[0], record[1 + 2 * 1024 + 5 * 32 + 9] = 7, 200
    (tmp_path / "cifar10" / UNPACKED / "test_batch.bin").write_bytes(record)
    data = load(tmp_path)
    assert data.test.inputs[0, 5, 9, 2] == data.test.inputs.sum() == 200
    assert data.class_names[data.test.labels[0]] == "horse"


BATCH = f"{UNPACKED}/data_batch_3.bin"
DAMAGE = {
    "empty": (BATCH, lambda old: b"", "truncated"),
    "one byte short": (BATCH, lambda old: old[:-1], "truncated"),
    "eleventh class": (BATCH, lambda old: b"\x0a" + old[1:], "example 0 has label 10"),
    "empty archive": (ARCHIVE, lambda old: b"", "unpacked"),
    "web page": (ARCHIVE, lambda old: b"<html>Forbidden</html>", "unpacked"),
    "gzip cut": (ARCHIVE, lambda old: old[: len(old) // 2], "truncated"),
    "gzip checksum": (ARCHIVE, lambda old: old[:-8] + bytes(4) + old[-4:], "unpacked"),
    "tar cut": (ARCHIVE, lambda old: gzip.decompress(old)[:50_000], "unpacked"),
    "batches missing": (
        ARCHIVE,
        lambda old: tar_bytes([("test_batch.bin", bytes(3073))]),
        "lacks data_batch_1",
    ),
    "batch twice": (ARCHIVE, lambda old: tar_bytes([("test_batch.bin", bytes(3073))] * 2), "twice"),
}


@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_file_is_named(tmp_path, name, damage, message):
    write_cifar(tmp_path / "cifar10", packed=name == ARCHIVE)
    path = tmp_path / "cifar10" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError) as caught:
        load(tmp_path)
    assert path.name in str(caught.value)
    assert message in str(caught.value).replace(str(tmp_path), "")


def test_full_batch_cut_between_two_records_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "_FULL_BATCH", 10)
    written = write_cifar(tmp_path / "cifar10", train=50, test=10)
    assert_holds(load(tmp_path), written)
    path = tmp_path / "cifar10" / BATCH
    path.write_bytes(path.read_bytes()[: 4 * 3073])
    with pytest.raises(UsageError, match=r"data_batch_3\.bin .* 4 images and not 10"):
        load(tmp_path)


def test_missing_batch_is_named(tmp_path):
    write_cifar(tmp_path / "cifar10")
    (tmp_path / "cifar10" / BATCH).unlink()
    with pytest.raises(UsageError, match=r"lacks data_batch_3\.bin\."):
        load(tmp_path)


def write_pickled(root, protocol):
    """The folder that torchvision leaves behind."""
    (folder := root / "cifar-10-batches-py").mkdir()
    written = examples(10, 4, (32, 32, 3))
    parts = [(written.train_images[n : n + 2], written.train_labels[n : n + 2]) for n in range(0, 10, 2)]
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, (images, labels) in zip(names, [*parts, written[2:]], strict=True):
        batch = {b"data": images.transpose(0, 3, 1, 2).reshape(-1, 3072), b"labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return written


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_torchvisions_folder_loads_by_name_and_by_path(tmp_path, protocol):
    written = write_pickled(tmp_path, protocol)
    assert_holds(load(tmp_path), written)
    for path in (tmp_path, tmp_path / "cifar-10-batches-py"):
        assert_holds(data := load_dataset(path, validation_fraction=0), written)
        assert (data.name, data.class_names[0]) == ("cifar10", "airplane")


def test_a_pickle_can_hold_only_plain_arrays(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_pickled(tmp_path, 2)
    for data, message in (Call(), "only plain arrays"), (np.full((1, 3072), None), "3,072 bytes"):
        (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps({"data": data, "labels": [0]}))
        with pytest.raises(UsageError, match=f"test_batch.*{message}"):
            load(tmp_path)
    assert not (tmp_path / "made").exists()
