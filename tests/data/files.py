"""Writers of small data sets in the published formats, for any test that needs a data folder.

`write_mnist(data_dir / "mnist")` and `write_cifar(data_dir / "cifar10")` return the arrays that they wrote.
"""

import gzip
import io
import struct
import tarfile
from typing import NamedTuple

import numpy as np


class Written(NamedTuple):
    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


def examples(train, test, shape, seed=0):
    """Noisy images whose brightness tells the class, so that a model can learn them. Classes are balanced."""
    rng = np.random.default_rng(seed)
    arrays = []
    for count in (train, test):
        labels = rng.permutation(np.arange(count) % 10).astype(np.uint8)
        noise = rng.integers(0, 31, (count, *shape), dtype=np.uint8)
        arrays += [noise + 25 * labels[:, None, None, None], labels]
    return Written(*arrays)


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def write_mnist(folder, *, train=60, test=20, size=(28, 28), gzipped=True, seed=0):
    """Write the four IDX files of MNIST or Fashion-MNIST."""
    folder.mkdir(parents=True, exist_ok=True)
    written = examples(train, test, (*size, 1), seed)
    for prefix, (images, labels) in {"train": written[:2], "t10k": written[2:]}.items():
        for kind, array in {"images-idx3": images[..., 0], "labels-idx1": labels}.items():
            if gzipped:
                (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(array), mtime=0))
            else:
                (folder / f"{prefix}-{kind}-ubyte").write_bytes(idx_bytes(array))
    return written


def cifar_bytes(images, labels):
    return b"".join(
        bytes([label]) + image.transpose(2, 0, 1).tobytes() for image, label in zip(images, labels, strict=True)
    )


def tar_bytes(members):
    """An uncompressed archive of (name, content) pairs."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_cifar(folder, *, train=50, test=20, packed=False, seed=0):
    """Write CIFAR-10's binary version, as its archive or as the folder that the archive unpacks to."""
    folder.mkdir(parents=True, exist_ok=True)
    written = examples(train, test, (32, 32, 3), seed)
    members = {"cifar-10-batches-bin/test_batch.bin": cifar_bytes(*written[2:])}
    for number, rows in enumerate(np.array_split(np.arange(train), 5), start=1):
        content = cifar_bytes(written.train_images[rows], written.train_labels[rows])
        members[f"cifar-10-batches-bin/data_batch_{number}.bin"] = content
    if packed:
        # As in the published archive, the batches are not in order.
        content = tar_bytes(reversed(members.items()))
        (folder / "cifar-10-binary.tar.gz").write_bytes(gzip.compress(content, 1, mtime=0))
    else:
        (folder / "cifar-10-batches-bin").mkdir(exist_ok=True)
        for name, content in members.items():
            (folder / name).write_bytes(content)
    return written


def assert_holds(data, written):
    """The data set, loaded with no validation split, is what was written."""
    loaded = (data.train.inputs, data.train.labels, data.test.inputs, data.test.labels)
    for actual, expected in zip(loaded, written, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert (data.train.inputs.dtype, data.train.labels.dtype) == (np.uint8, np.int32)
