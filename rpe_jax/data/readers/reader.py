"""The interface of a file format, and the examples that it finds."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from rpe_jax._names import clean_name
from rpe_jax.data.options import DataOptions
from rpe_jax.data.schema import Request, Schema
from rpe_jax.tasks import RawLabels

ROLES = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
LEFT_OUT = -1
_Method = TypeVar("_Method", bound=Callable[..., Any])
_ROLE_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclasses.dataclass(frozen=True)
class Collection:
    """Examples before they are split.

    Attributes:
        inputs: images as an array or `LazyRows`, `Tokens`, or a text's `Stream`, which needs none of the rest.
        labels: None for examples that are yet to be labelled. Those of tokens are in the order of the file.
        roles: each example's index in `ROLES`, or None if the data names no splits.
        groups: each example's subject, such as its patient, if the data has any.
        names: what the data calls each example, if it does.
        files: each example's file, if the data has several.
        paths: each image's path within its folder. Unlike a name, it does not tell an example in other data.
        sizes: each new image's size before it was resized, which its predicted mask gets.
    """

    inputs: Any
    labels: RawLabels | None = None
    roles: np.ndarray | None = None
    groups: np.ndarray | None = None
    names: Sequence[str | int] | None = None
    files: Sequence[str] | None = None
    paths: Sequence[str] | None = None
    sizes: Sequence[tuple[int, ...]] | None = None


def role_of(word: str) -> int | None:
    """Return the split that a word such as Val names."""
    return _ROLE_WORDS.get(word.strip().casefold())


def parsed_once(method: _Method) -> _Method:
    """Keep a method's first result, so that a reader's `read` gets what its `infer` has parsed."""

    @functools.wraps(method)
    def cached(self: object, *arguments: Any, **keywords: Any) -> Any:
        results = vars(self).setdefault("_parsed", {})
        if method not in results:
            results[method] = method(self, *arguments, **keywords)
        return results[method]

    return cast(_Method, cached)


class Reader(abc.ABC):
    """The data at one path. `infer` and `read` are as scikit-learn's fit and transform.

    A reader keeps what it has parsed, so that calling both costs one pass over the files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = clean_name(path.name)  # of the data set, in results

    @classmethod
    @abc.abstractmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        """Tell whether this is the reader for a path that no earlier one in `FORMATS` took."""

    @abc.abstractmethod
    def infer(self, request: Request) -> Schema:
        """Work out how to read the data, and log it. Refuse options that do not apply."""

    @abc.abstractmethod
    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        """Return the examples as the schema describes them. It may have been inferred from other data."""
