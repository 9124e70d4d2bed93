"""Arrays of tokens: padded with a mask or lengths, or one example after another."""

from typing import Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax.data.points.tokens import Tokens, require_lengths
from rpe_jax.data.readers import limits
from rpe_jax.data.schema import Request, TokenSchema

_SHAPES = (
    "Positions are [examples, tokens, coordinates] and features [examples, tokens, features], with a mask "
    "[examples, tokens] or lengths [examples] if they are padded. With lengths, all tokens may also share one axis."
)


class _Layout(NamedTuple):
    """Where a part's real tokens are. The mask has one axis if all tokens share one, and else two."""

    mask: np.ndarray
    lengths: np.ndarray


class _TokenType(NamedTuple):
    features: int
    coords: int
    dates: bool

    def __str__(self) -> str:
        return f"{self.features} features and {self.coords} {'dates' if self.dates else 'coordinates'}"


def infer_tokens(parts: dict[str, dict[str, Any]], request: Request) -> TokenSchema:
    place, part = next(iter(parts.items()))
    found = _type_of(part, _layout(part, place))
    dates = ("positions",) if found.dates else ()
    return request.schema(TokenSchema, features=found.features, coords=found.coords, dates=dates)


def read_tokens(parts: dict[str, dict[str, Any]], schema: TokenSchema) -> tuple[Tokens, list[int]]:
    """Return all parts' real tokens, and how many examples each part has."""
    features = []
    positions = []
    lengths = []
    for place, part in parts.items():
        if "labels" not in part:
            part = _with_lengths_if_single(part, schema)
        layout = _layout(part, place)
        require_lengths(layout.lengths, lambda index, at=place: f"Example {index} of {at}", schema.options.max_tokens)
        found = _type_of(part, layout)
        wanted = _TokenType(schema.features, schema.coords, bool(schema.dates))
        if schema.offsets_as_features:  # the features are not used
            wanted = wanted._replace(features=found.features)
        if found != wanted:
            raise UsageError(f"The tokens of {place} have {found}, but those of training have {wanted}.")
        positions.append(_real_rows(part["positions"], layout))
        features.append(np.zeros((len(positions[-1]), 0)))
        if "inputs" in part and not schema.offsets_as_features:
            features[-1] = _real_rows(part["inputs"], layout).astype(np.float64)
        for kind, wrong, fault in (
            ("positions", ~np.isfinite(positions[-1]), "NaN or infinity. If it is padding, add a mask or lengths."),
            ("features", np.isinf(features[-1]), "infinity. NaN marks a missing value."),
        ):
            if wrong.any():
                example = np.searchsorted(np.cumsum(layout.lengths), wrong.any(axis=1).argmax(), "right")
                raise UsageError(f"The {kind} of example {example} in {place} contain {fault}")
        lengths.append(layout.lengths)
    tokens = Tokens.of(np.concatenate(features), list(np.concatenate(positions).T), np.concatenate(lengths))
    return tokens, [len(each) for each in lengths]


def token_labels(part: dict[str, Any], place: str) -> np.ndarray:
    """Return the label of each real token."""
    mask = _layout(part, place).mask
    labels = np.asarray(part["labels"])
    if labels.shape not in (mask.shape, (*mask.shape, 1)):
        raise UsageError(
            f"This task needs a label for each token, {mask.shape}, but the labels of {place} have the shape "
            f"{labels.shape}. For a target for each example, use --task classification, regression or multi-label."
        )
    return labels.reshape(mask.shape)[mask]


def _with_lengths_if_single(part: dict[str, Any], schema: TokenSchema) -> dict[str, Any]:
    """One new example may come without the axis of examples."""
    axes = 1 if schema.coords == 1 else 2
    if "positions" in part and part["positions"].ndim == axes and not part.keys() & {"mask", "lengths"}:
        return part | {"lengths": np.array([len(part["positions"])])}
    return part


def _layout(part: dict[str, Any], place: str) -> _Layout:
    shapes = ", ".join(f"{kind} {array.shape}" for kind, array in part.items())
    misfit = UsageError(f"The arrays of {place} do not fit together: {shapes}. {_SHAPES}")
    if "positions" not in part or part.keys() >= {"mask", "lengths"} or 0 in part["positions"].shape:
        raise misfit
    size = sum(array.nbytes for array in part.values())
    limits.require_token_memory(size, f"The tokens of {place}", "Sample them.")
    positions = part["positions"]
    features = part.get("inputs")
    if positions.dtype.kind not in "uifMm" or (features is not None and features.dtype.kind not in "buif"):
        raise UsageError(f"The features of {place} must be numbers, and the positions numbers or datetime64 values.")

    if "lengths" in part:
        layout = _layout_from_lengths(np.asarray(part["lengths"]), positions.shape)
    else:
        layout = _layout_from_mask(part.get("mask"), positions.shape)
    if layout is None:
        raise misfit
    axes = layout.mask.ndim
    for array in positions, features:
        if array is not None and (array.shape[:axes] != layout.mask.shape or array.ndim > axes + 1):
            raise misfit
    return layout


def _layout_from_lengths(lengths: np.ndarray, shape: tuple[int, ...]) -> _Layout | None:
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or not lengths.size or not shape:
        return None
    lengths = lengths.astype(np.int64)
    may_share_an_axis = len(shape) == 1 or (len(shape) == 2 and len(lengths) != shape[0])
    if may_share_an_axis and shape[0] == lengths.sum():
        return _Layout(np.ones(shape[0], bool), lengths)
    if len(shape) < 2 or len(lengths) != shape[0] or lengths.max() > shape[1]:
        return None
    return _Layout(np.arange(shape[1]) < lengths[:, None], lengths)


def _layout_from_mask(given: Any, shape: tuple[int, ...]) -> _Layout | None:
    if len(shape) < 2:
        return None
    mask = np.ones(shape[:2], bool) if given is None else np.asarray(given)
    if mask.shape != shape[:2] or not np.isin(mask, (0, 1)).all():
        return None
    mask = mask.astype(bool)
    return _Layout(mask, mask.sum(axis=1, dtype=np.int64))


def _real_rows(array: Any, layout: _Layout) -> np.ndarray:
    rows = np.asarray(array)[layout.mask]
    return rows[:, None] if rows.ndim == 1 else rows


def _type_of(part: dict[str, Any], layout: _Layout) -> _TokenType:
    def width(array: Any) -> int:
        return array.shape[-1] if array.ndim > layout.mask.ndim else 1

    features = width(part["inputs"]) if "inputs" in part else 0
    return _TokenType(features, width(part["positions"]), part["positions"].dtype.kind == "M")
