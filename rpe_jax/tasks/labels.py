"""How the values in a user's files become labels: indices of classes, or columns of numbers."""

from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import Spellings, clean_name, find_names, merge_spellings, natural_order
from rpe_jax._text import format_list

MISSING = -1


class RawLabels(NamedTuple):
    """Labels as a reader found them.

    Attributes:
        parts: numbers or texts, by a phrase that says where they are. The parts follow one another. A row is an
            example's or, for a task with a target for each token, a token's or an image's.
        names: of the classes or of the columns, if the data gives any.
    """

    parts: dict[str, np.ndarray]
    names: tuple[str, ...] | None = None


class Labels(NamedTuple):
    """Labels in their stored type, with the names of their classes or columns."""

    values: np.ndarray
    names: tuple[str, ...]


def as_texts(values: np.ndarray) -> list[str]:
    return [clean_name(value if isinstance(value, bytes) else str(value)) for value in values.ravel().tolist()]


def whole_or_text(values: np.ndarray, where: str, task_for_numbers: str) -> np.ndarray:
    """Return values that can name classes. Floats become integers."""
    if values.dtype.kind == "f":
        wrong = ~(np.abs(values) < np.float64(2**53)) | (values != values.round())
    elif values.dtype.kind in "biuSUT":
        return values
    else:
        wrong = np.array([not isinstance(value, str | bytes | int) for value in values.ravel().tolist()])
    if wrong.any():
        index = tuple(np.argwhere(wrong.reshape(values.shape))[0])
        raise UsageError(
            f"Entry {index[0]} of the labels of {where} is {values[index]}, but a class is a whole number or a text. "
            f"To predict numbers, add --task {task_for_numbers}."
        )
    if values.dtype.kind == "f":
        return values.astype(np.int64)
    return values


def index_classes(raw: RawLabels, missing: tuple[str, ...] = ()) -> Labels:
    """Return each label's index among the classes. Without names, a class is called by its label."""
    distinct = []
    for values in raw.parts.values():
        if values.dtype.kind == "O":
            values = np.array(as_texts(values)).reshape(values.shape)
        uniques, inverse = np.unique(values, return_inverse=True)
        distinct.append((as_texts(uniques), inverse.reshape(values.shape)))
    found = {text for texts, _ in distinct for text in texts}.difference(missing)
    names = raw.names
    if names is None:
        names = tuple(sorted(found, key=natural_order))
        indices = {name: index for index, name in enumerate(names)}
    else:
        indices = _indices_of_named(raw, names, found)
    parts = [np.array([indices.get(text, MISSING) for text in texts], np.int32)[inverse] for texts, inverse in distinct]
    return Labels(np.concatenate(parts), names)


def _indices_of_named(raw: RawLabels, names: tuple[str, ...], found: set[str]) -> dict[str, int]:
    """Labels may be indices of the names, or the names themselves."""
    kinds = {values.dtype.kind for values in raw.parts.values()}
    by_number = {}
    if kinds <= set("iu"):
        by_number = {str(index): index for index in range(len(names))}
    elif kinds == {"b"} and len(names) == 2:
        by_number = {"False": 0, "True": 1}
    for indices in by_number, {name: index for index, name in enumerate(names)}:
        if indices.keys() >= found:
            return indices
    wrong = min(found.difference(by_number or names), key=natural_order)
    raise UsageError(
        f"{format_list(raw.parts)} has the label {wrong}, which is neither one of its {len(names)} class names nor an "
        "index of one."
    )


def merge_classes(labels: Labels, spellings: Spellings | None) -> Labels:
    """Return the labels with one class for all spellings of a name."""
    counts = np.bincount(labels.values[labels.values != MISSING], minlength=len(labels.names))
    merged = merge_spellings(dict(zip(labels.names, counts.tolist(), strict=True)), "classes", spellings)
    names = tuple(name for name in labels.names if merged[name] == name)
    return Labels(match_classes(Labels(labels.values, tuple(merged.values())), names, ""), names)


def refuse_measurements(labels: Labels, where: str) -> None:
    """Refuse classes that are called by numbers, if there are so many that they look like measurements."""
    try:
        numbers = np.array([float(name.replace(",", ".").replace("\N{MINUS SIGN}", "-")) for name in labels.names])
    except ValueError:
        return
    count = len(numbers)
    examples = len(labels.values)
    if (numbers != numbers.round()).any():
        continuous = count > 10 or count > max(2, examples / 2)
    else:
        continuous = count > max(20, examples / 3)
    if continuous:
        raise UsageError(
            f"The labels of {where} look like measurements: {examples:,} examples have {count:,} different numbers, "
            f"such as {labels.names[count // 2]}. To predict a number, add --task regression. If they are classes, add "
            "--task classification."
        )


def as_numbers(values: np.ndarray, where: str) -> np.ndarray:
    """Return float64."""
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    try:
        return np.array(as_texts(values), np.float64).reshape(values.shape)
    except ValueError as error:
        raise UsageError(
            f"This task needs numbers, but the labels of {where} are texts ({error}). For classes, choose a "
            "classification task."
        ) from None


def read_columns(raw: RawLabels) -> Labels:
    """Return float64 `[examples, columns]`."""
    parts = []
    for where, values in raw.parts.items():
        if values.ndim > 2 or not values.size:
            raise UsageError(
                f"The labels of {where} have the shape {values.shape}, but this task needs [examples, columns]. For a "
                "target for each token or patch, use --task token-classification or token-regression."
            )
        parts.append(as_numbers(values, where).reshape(len(values), -1))
        if parts[-1].shape[1] != parts[0].shape[1]:
            raise UsageError(
                f"The labels of {where} have {parts[-1].shape[1]} columns, and others {parts[0].shape[1]}."
            )
    return Labels(np.concatenate(parts), column_names(raw, parts[0].shape[1]))


def column_names(raw: RawLabels, count: int) -> tuple[str, ...]:
    if raw.names is None:
        return _unnamed(count)
    if len(raw.names) != count:
        raise UsageError(f"The labels of {format_list(raw.parts)} have {count} columns, but {len(raw.names)} names.")
    return raw.names


def _unnamed(count: int) -> tuple[str, ...]:
    if count == 1:
        return ("target",)
    return tuple(f"target {index}" for index in range(count))


def match_classes(labels: Labels, names: tuple[str, ...], where: str) -> np.ndarray:
    """Return the labels as indices of these names."""
    indices = find_names(labels.names, names)
    present = np.unique(labels.values[labels.values != MISSING]).tolist()
    unknown = [labels.names[index] for index in present if indices[index] < 0]
    if unknown:
        raise UsageError(
            f"{where} has classes that this run does not know: {format_list(map(repr, unknown))}. It was trained on "
            f"{format_list(map(repr, names), 20)}."
        )
    return np.array([*indices, MISSING], np.int32)[labels.values]


def match_columns(labels: Labels, names: tuple[str, ...], where: str) -> np.ndarray:
    """Return the columns with these names, in their order. If one side has no names, the order decides."""
    count = len(names)
    if labels.names == names or (len(labels.names) == count and _unnamed(count) in (labels.names, names)):
        return labels.values
    indices = find_names(names, labels.names)
    lacking = [name for name, index in zip(names, indices, strict=True) if index < 0]
    if lacking:
        raise UsageError(
            f"{where} lacks targets that this run predicts: {format_list(map(repr, lacking))}. It has "
            f"{format_list(map(repr, labels.names), 20)}."
        )
    return labels.values[:, indices]
