"""The table of data sets that load by name."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rpe_jax._errors import UsageError
from rpe_jax.data.builtin import generated, published
from rpe_jax.data.builtin.download import Published, RemoteFile


@dataclasses.dataclass(frozen=True)
class BuiltinDataset:
    """What is known of a data set without loading it, and how to load it.

    Attributes:
        image_shape: Height, width and channels of the published images, or None for tokens.
        load: Given the data folder or None, returns the train and test splits, or if `is_text` a file's path.
        grid: As for `Dataset`.
    """

    description: str
    image_shape: tuple[int, int, int] | None
    class_names: tuple[str, ...]
    load: Callable[[Path | None], Any] = dataclasses.field(repr=False)
    grid: tuple[int, ...] | None = None
    is_text: bool = False

    @property
    def num_classes(self) -> int:
        """The number of class names."""
        return len(self.class_names)


def _generated(load: generated.GeneratedData, question: str, class_names: tuple[str, ...]) -> BuiltinDataset:
    return BuiltinDataset(f"Generated: {question}", None, class_names, load, load.grid)


def _idx_files(base_url: str, *checks: tuple[int, str]) -> tuple[RemoteFile, ...]:
    return tuple(
        RemoteFile(f"{base_url}/{name}.gz", *check) for name, check in zip(published.IDX_FILES, checks, strict=True)
    )


# These repeat the records of tensorflow-datasets, which takes seconds to import. A test compares the two.
_MNIST_FILES = _idx_files(
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
    (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
    (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
    (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
)
_FASHION_FILES = _idx_files(
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
    (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
    (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
    (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
)
_CIFAR_FILE = RemoteFile(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    170052171,
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)

_DIGITS = tuple("0123456789")
_CLOTHES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
_OBJECTS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

DATASETS: dict[str, BuiltinDataset] = {
    "mnist": BuiltinDataset(
        description="Handwritten digits, 60,000 to train on and 10,000 to test on",
        image_shape=(28, 28, 1),
        class_names=_DIGITS,
        load=Published("mnist", published.read_idx_folder, published.holds_idx, _MNIST_FILES, "MNIST/raw"),
    ),
    "fashion-mnist": BuiltinDataset(
        description="Images of clothing, 60,000 to train on and 10,000 to test on",
        image_shape=(28, 28, 1),
        class_names=_CLOTHES,
        load=Published(
            "fashion-mnist", published.read_idx_folder, published.holds_idx, _FASHION_FILES, "FashionMNIST/raw"
        ),
    ),
    "cifar10": BuiltinDataset(
        description="Photographs of animals and vehicles, 50,000 to train on and 10,000 to test on",
        image_shape=(32, 32, 3),
        class_names=_OBJECTS,
        load=Published(
            "cifar10", published.read_cifar_folder, published.holds_cifar, (_CIFAR_FILE,), "cifar-10-batches-py"
        ),
    ),
    "mnist-5k": BuiltinDataset(
        description="MNIST digits that need no download, 4,000 to train on and 1,000 to test on",
        image_shape=(28, 28, 1),
        class_names=_DIGITS,
        load=lambda data_dir: published.read_mnist_5k(),
    ),
    "shakespeare": BuiltinDataset(
        description="Plays for a language model, 1,003,854 characters to train on and 111,540 to test on",
        image_shape=None,
        class_names=published.SHAKESPEARE_CHARACTERS,
        load=Published(
            "shakespeare", published.shakespeare_file, published.holds_shakespeare, (published.SHAKESPEARE_FILE,)
        ),
        is_text=True,
    ),
    "absolute-position": _generated(
        generated.ABSOLUTE_POSITION,
        "in which quadrant of a grid is the marker? Needs an absolute encoding, such as learned",
        ("top left", "top right", "bottom left", "bottom right"),
    ),
    "relative-position": _generated(
        generated.RELATIVE_POSITION,
        "on which side of A is B? Tested at places never seen in training",
        ("left", "right", "above", "below"),
    ),
    "points-3d": _generated(
        generated.POINTS_3D,
        "which of four coloured points in space is nearest to the marker?",
        ("red", "green", "blue", "yellow"),
    ),
    "irregular-times": _generated(
        generated.IRREGULAR_TIMES,
        "among events at real-valued times, does B come soon or long before or after A?",
        ("long before", "just before", "just after", "long after"),
    ),
}


def published_in(folder: Path) -> tuple[str, Path] | None:
    """The name and folder of the published data set that a path holds, in our layout or in torchvision's."""
    try:
        inner = [*sorted(folder.glob("*MNIST/raw")), *(folder / name for name in ("mnist", "fashion-mnist", "cifar10"))]
        places = [
            place
            for place in (folder, folder / "raw", *inner)
            if published.holds_idx(place) or published.holds_cifar(place)
        ]
    except OSError:
        return None  # the next reader says what is wrong
    if len({str(place).lower() for place in places}) > 1:
        raise UsageError(f"{folder} holds several data sets. Choose one, as in --data mnist --data-dir {folder}.")
    if not places:
        return None
    owner = (places[0].parent if places[0].name == "raw" else places[0]).name.lower()
    if published.holds_idx(places[0]) and owner in ("kmnist", "emnist", "qmnist"):
        raise UsageError(f"{places[0]} is not MNIST or Fashion-MNIST. Save its arrays in an .npz file.")
    if published.holds_cifar(places[0]):
        return "cifar10", places[0]
    if "fashion" in owner:
        return "fashion-mnist", places[0]
    return "mnist", places[0]
