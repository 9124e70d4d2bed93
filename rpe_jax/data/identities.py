"""What tells examples apart: their names in results, and 64-bit hashes, which runs store and so must not change."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rpe_jax._names import key_of
from rpe_jax.data.lazy import real_tokens, row_blocks
from rpe_jax.data.readers.reader import LEFT_OUT, ROLES, Collection
from rpe_jax.data.split import Split


def _sha64(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<u8")


def hash_images(images: Any) -> np.ndarray:
    return _sha64(image.tobytes() for rows in row_blocks(images) for image in images[rows])


def hash_identities(found: Collection, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Hash each example's subject, its name, and its name with its label, where the data has those, however spelt."""
    hashes = {}
    for kind, names in ("subject", found.groups), ("name", found.names):
        if names is not None:
            hashes[kind] = _sha64(ascii((kind, key_of(str(name)))).encode() for name in names)
    if "name" in hashes:
        first_labels = labels.reshape(len(labels), -1)[:, 0].astype(np.float64)
        hashes["labelled"] = _splitmix64(hashes["name"] ^ first_labels.view(np.uint64))
    return hashes


def has_seen_name(identities: dict[str, np.ndarray], seen: np.ndarray) -> np.ndarray | bool:
    """Tell for each example whether a run has seen its subject, or has seen it in another version.

    Two sites may both number their examples from 1, so names count only if nearly all come with the same label.
    """
    matches = {kind: np.isin(hashes, seen) for kind, hashes in identities.items()}
    found = matches.get("subject", False)
    if "name" in matches and matches["labelled"].sum() >= max(10, 0.95 * matches["name"].sum()):
        return found | matches["name"]
    return found


def hash_tokens(features: np.ndarray, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash examples whose tokens follow one another. The tokens' order does not count, as it does not in attention."""
    hashes = np.zeros(len(features), np.uint64)
    for column in (*features.T, *positions.T):
        values = np.where(np.isnan(column), np.inf, column).astype(np.float64) + 0.0  # one NaN, and one zero
        hashes = _splitmix64(hashes ^ values.view(np.uint64))
    return np.add.reduceat(hashes, np.cumsum(lengths) - lengths)


def hash_split(split: Split) -> np.ndarray:
    """Hash what the model gets of each example."""
    if split.positions is None:
        return hash_images(split.inputs)
    parts = [np.zeros(0, np.uint64)]
    for rows in row_blocks(split.inputs):
        lengths = split.lengths[rows] if split.mask is None else split.mask[rows].sum(axis=1)
        features = real_tokens(split.inputs, split.mask, rows)
        positions = real_tokens(split.positions, split.mask, rows)
        parts.append(hash_tokens(features, positions, lengths))
    return np.concatenate(parts)


def _splitmix64(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


@dataclasses.dataclass(frozen=True)
class ExampleIndex:
    """All examples in the order of the data, which each split keeps.

    Attributes:
        found: what the reader knew of them, without inputs or labels.
        roles: each one's index in `ROLES`, as assigned.
        groups: numbers that are equal for related examples. None if all are independent.
    """

    found: Collection
    roles: np.ndarray
    groups: np.ndarray | None = None

    @functools.cached_property
    def names(self) -> list[str | int]:
        """The data's own name for each, or else its number from 0, within any split that the data names."""
        found = self.found
        if found.paths is not None:
            return list(found.paths)
        if found.names is not None:
            if found.files is None or len(set(found.names)) == len(found.names):
                return list(found.names)
            files = [Path(*Path(file).parts[-2:]).as_posix() for file in found.files]
            return [f"{file}: {name}" for file, name in zip(files, found.names, strict=True)]
        if found.roles is None:
            return list(range(len(self.roles)))
        numbers = np.zeros(len(self.roles), int)
        for role in range(len(ROLES)):
            numbers[found.roles == role] = np.arange(np.count_nonzero(found.roles == role))
        return [f"{ROLES[role]} {number}" for role, number in zip(found.roles.tolist(), numbers.tolist(), strict=True)]

    def columns(self, rows: np.ndarray) -> dict[str, list[Any]]:
        """Return the names of these examples, and any groups: their subjects, or else numbers."""
        columns: dict[str, list[Any]] = {"example": [self.names[row] for row in rows.tolist()]}
        if self.groups is not None:
            groups = self.groups if self.found.groups is None else self.found.groups
            columns["group"] = groups[rows].tolist()
        return columns

    def split_columns(self) -> dict[str, list[Any]]:
        """Return the table of who is in which split."""
        words = dict(enumerate(ROLES)) | {LEFT_OUT: "left out"}
        return self.columns(np.arange(len(self.roles))) | {"split": [words[role] for role in self.roles.tolist()]}
