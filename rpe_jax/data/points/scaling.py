"""The training tokens' statistics, and the float32 arrays that they make of any tokens, without losing detail."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._text import format_list
from rpe_jax.data import split
from rpe_jax.data.lazy import LazyRows, Ragged, is_ragged
from rpe_jax.data.points.tokens import Tokens
from rpe_jax.data.readers import limits
from rpe_jax.data.schema import Schema, TableSchema, TokenSchema
from rpe_jax.data.split import Split

logger = logging.getLogger("rpe_jax")
NEAR = 4096  # units from zero within which float32 resolves a two-thousandth of one
UNUSED = (0.0, 0.0)  # the bounds of a feature that training never had
_TAIL = 0.01  # the share of a feature's values, at each end, that has no say in its bounds
_NEIGHBOURS = 1024  # the positions of an example whose gaps are measured
_FAR = 5  # times the training values' width, by which a new value must exceed them to be remarked on
_MOST_CELLS = 2**16
_BLOCK_TOKENS = 2**13
_MOST_UNITS = 2**22  # from zero. Beyond, float32 resolves no more than half of one


def choose_frame(tokens: Tokens, train: np.ndarray, schema: TokenSchema) -> TokenSchema:
    """Return the schema with the statistics of the examples whose indices are in `train`."""
    schema = with_unit_and_origin(tokens, train, schema)
    unit = np.array(schema.options.position_unit)
    origin = "zero" if schema.options.position_origin == "zero" else "each example's lowest"
    units = " and ".join(f"{each:g}" for each in (unit if np.ptp(unit) else unit[:1]))
    if schema.dates:
        units += " (seconds, for dates)"
    remark = "Positions are measured from %s, in units of %s. Wavelengths, radii and shifts count in these units."
    logger.info(remark, origin, units)

    in_training = np.isin(np.arange(len(tokens)), train).repeat(tokens.lengths)
    examples = np.arange(len(tokens)).repeat(tokens.lengths)[in_training]
    features = [_describe_feature(column[in_training], examples, schema) for column in tokens.features.T]
    if schema.revision > 1:
        positions = tokens.positions(schema.options.position_origin)
        farthest = np.abs(positions / unit).max()
        if farthest > _MOST_UNITS:
            raise UsageError(
                f"Positions reach {farthest:.3g} units, where float32 resolves only {farthest / 2**23:.2g} of a unit. "
                "Use --position-origin example, a larger --position-unit, or shorter examples."
            )
        ranges = [feature.range for feature in features]
        for values in positions.compress(in_training, axis=0).T:  # wider: longer examples are what encodings are for
            ranges.append(_widened(values, 4 * _FAR * float(np.ptp(values))))
        schema = dataclasses.replace(schema, ranges=tuple(ranges), tail_scales=tuple(f.tail_scale for f in features))
    unused = sum(not feature.measured for feature in features)
    if unused:
        logger.warning("%d of %d features have no value in the training split, and are ignored.", unused, len(features))
    if not any(feature.informative for feature in features) and not schema.geometric:
        # Attention only takes means of the tokens' values, so equal tokens stay equal under any relative encoding.
        logger.info("No feature varies, so each token gets its offset from its example's centroid as its features.")
        return dataclasses.replace(
            schema, centres=(), bounds=None, tail_scales=None, fills=None, gaps=(), offsets_as_features=True
        )

    gaps = tuple(index for index, feature in enumerate(features) if feature.has_gaps)
    if gaps:
        logger.info(
            f"{len(gaps)} of {len(features)} features have missing values. Those become the training mean, and a "
            "further feature for each says where it was measured."
        )
    outliers = [feature.outliers for feature in features if feature.outliers]
    if outliers:
        logger.info(
            f"{sum(outliers):,} training values, in {len(outliers)} features, lie far outside the rest, and are "
            "squashed."
        )
    bounds = tuple(feature.bounds for feature in features)
    return dataclasses.replace(
        schema,
        bounds=bounds if any(bounds) else None,
        fills=tuple(feature.mean for feature in features),
        centres=tuple(feature.centre for feature in features),
        gaps=gaps,
        offsets_as_features=False,
    )


def squash(values: np.ndarray, bounds: np.ndarray | tuple[float, float], tail_scales: np.ndarray | float) -> np.ndarray:
    """Keep the values within the bounds, and compress the rest as asinh does, so that they keep their order."""
    within = values.clip(bounds[0], bounds[1])
    with np.errstate(over="ignore"):
        excess = (values - within) / np.where(np.greater(tail_scales, 0), tail_scales, np.inf)
    return np.where(excess == 0, within, within + tail_scales * np.arcsinh(excess.clip(-1e300, 1e300)))


class _Feature(NamedTuple):
    """One feature in the training split. `outliers` counts the values outside its bounds."""

    measured: bool = False
    informative: bool = False
    has_gaps: bool = False
    bounds: tuple[float, float] | None = None
    tail_scale: float = 0.0
    outliers: int = 0
    mean: float = 0.0
    centre: float = 0.0
    range: tuple[float, float] = UNUSED


def _describe_feature(column: np.ndarray, examples: np.ndarray, schema: TokenSchema) -> _Feature:
    missing = np.isnan(column)
    if missing.all():
        return _Feature(bounds=UNUSED)
    has_gaps = bool(missing.any())
    given = column[~missing] if has_gaps else column
    values = given
    bounds = _bounds(given) if has_gaps else _bounds_if_flattened(given)
    tail_scale = 0.0
    if bounds is not None:
        if schema.revision > 1:
            tail_scale = _tail_scale(column, examples, bounds)
        values = squash(given, bounds, tail_scale)

    lowest = float(values.min())
    spread = float(values.max()) - lowest
    if max(abs(lowest), spread) > 1e300:
        raise UsageError(f"The value {np.abs(values).max():.3g} is too large for float32. Scale the data down.")
    if spread == 0 and schema.revision > 1:
        bounds = (lowest, lowest)  # training cannot learn what another value means
    return _Feature(
        measured=True,
        informative=has_gaps or spread > 0,
        has_gaps=has_gaps,
        bounds=bounds,
        tail_scale=tail_scale,
        outliers=int(np.count_nonzero(values != given)),
        mean=float(values.mean()),
        centre=lowest if abs(lowest) > NEAR * spread else 0.0,
        range=_widened(given, _FAR * spread),
    )


def _tail_scale(column: np.ndarray, examples: np.ndarray, bounds: tuple[float, float]) -> float:
    """Squash rare outliers hard, as errors. Those that many examples have are signal, such as spikes."""
    low, high = bounds
    having = np.unique(examples[(column < low) | (column > high)])
    if 4 * len(having) > len(np.unique(examples)):
        return 4 * (high - low)
    return (high - low) / 10


def _widened(values: np.ndarray, margin: float) -> tuple[float, float]:
    return float(values.min()) - margin, float(values.max()) + margin


def _bounds(values: np.ndarray) -> tuple[float, float] | None:
    """Return the range of nearly all values, widened by itself on each side. A rare marker has none."""
    low = float(np.quantile(values, _TAIL, method="higher"))
    high = float(np.quantile(values, 1 - _TAIL, method="lower"))
    width = high - low
    if not 0 < width < 1e300:
        return None
    return low - width, high + width


def _bounds_if_flattened(values: np.ndarray) -> tuple[float, float] | None:
    """Return the bounds if the values outside them more than double the standard deviation."""
    third = values.max() / 3 - values.min() / 3
    in_outer_thirds = map(np.count_nonzero, (values <= values.min() + third, values >= values.max() - third))
    if min(in_outer_thirds) > _TAIL * len(values) + 2:  # so none is outside, which spares the quantiles
        return None
    bounds = _bounds(values)
    with np.errstate(over="ignore", invalid="ignore"):
        if bounds is None or values.std() <= 2 * values.clip(*bounds).std():
            return None
    return bounds


def with_unit_and_origin(tokens: Tokens, train: np.ndarray, schema: TokenSchema) -> TokenSchema:
    """Return the schema with the user's unit and origin, or those that suit the examples at the indices `train`."""
    options = schema.options
    coords = tokens.offsets.shape[1]
    if options.position_unit is None:
        firsts = tokens.firsts
        sampled = train[:: math.ceil(len(train) / 256)]
        examples = [tokens.offsets[firsts[index] :][: tokens.lengths[index]] for index in sampled]
        unit = _typical_gap(examples, on_sphere=isinstance(schema, TableSchema) and bool(schema.sphere))
    elif len(options.position_unit) in (1, coords):
        unit = np.broadcast_to(options.position_unit, coords)
    else:
        raise UsageError(f"position_unit needs one value, or one for each of the {coords} coordinates.")
    # Where a molecule lies means nothing, and float32 would round a distant one's shape.
    far = bool(schema.dates) or schema.geometric or (np.abs(tokens.starts[train]) / unit).max() > NEAR
    origin = "example" if far else "zero"
    return schema.resolved(position_unit=tuple(unit.tolist()), position_origin=options.position_origin or origin)


def _typical_gap(examples: list[np.ndarray], *, on_sphere: bool) -> np.ndarray:
    """Return the median distance to the nearest other position, as a round number.

    Coordinates share a unit unless their extents differ a hundredfold, as seconds and metres may.
    """
    extents = np.median([np.ptp(each, axis=0) for each in examples], axis=0)
    if on_sphere:  # a small region is flat, but its three axes are of one kind
        extents[:3] = extents[:3].max()
    spread = extents[extents > 0]
    scales = np.ones_like(extents)
    if spread.size and spread.max() > 100 * spread.min():
        scales = np.where(extents > 0, extents, 1)
    distances = [_nearest_distances(example, scales) for example in examples]
    gaps = [statistics.median(each.tolist()) for each in distances if each.size]
    if not gaps:
        return np.ones_like(extents)
    gap = np.median(gaps) * scales
    if (gap < 3).all() and not any((each % 1).any() for each in examples):
        return np.ones_like(gap)  # indices stay whole numbers, for the encodings with tables
    steps = np.round(3 * np.log10(gap)).astype(int).tolist()
    return np.array([float(f"{(1, 2, 5)[step % 3]}e{step // 3}") for step in steps])


def _nearest_distances(example: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the distance from each of the first distinct positions to its nearest neighbour."""
    if len(scales) == 1:  # such tokens are in order
        steps = np.diff(example[:, 0])
        steps = steps[steps > 0]
        return np.minimum(np.append(steps[:1], steps), np.append(steps, steps[-1:]))[:_NEIGHBOURS]
    from scipy.spatial import KDTree

    places = example[np.lexsort(example.T[::-1])] / scales
    places = places[np.append(True, np.diff(places, axis=0).any(axis=1))]  # np.unique is slow on rows
    if len(places) == 1:
        return np.zeros(0)
    distances, _ = KDTree(places).query(places[:_NEIGHBOURS], k=2)
    return np.asarray(distances)[:, 1]


def pad_tokens(tokens: Tokens, labels: np.ndarray, schema: TokenSchema) -> Split:
    """Return the tokens in the schema's frame, with zeros as padding. Without a frame they stay as they are."""
    lengths = tokens.lengths
    unit = np.array(schema.options.position_unit or 1.0)
    if schema.offsets_as_features:
        centroids = np.add.reduceat(tokens.offsets, tokens.firsts) / lengths[:, None]
        features = _as_float32((tokens.offsets - centroids.repeat(lengths, axis=0)) / unit)
    else:
        features = _prepared_features(tokens.features, schema)
    positions = _as_float32(tokens.positions(schema.options.position_origin) / unit)
    if not np.ptp(lengths):
        shape = (len(lengths), lengths[0], -1)
        return Split(features.reshape(shape), labels, positions.reshape(shape))

    if lengths.max() > 10 * lengths.mean():
        logger.info(
            f"The longest example has {lengths.max():,} tokens, and the median {np.median(lengths):,.0f}. "
            "--max-tokens thins the long ones."
        )
    real = np.ones(len(features), bool)
    arrays: list[Any] = [LazyRows.of(Ragged(values, lengths)) for values in (features, positions, real)]
    if arrays[0].nbytes < split.LARGE_BYTES:
        arrays = [array[:] for array in arrays]
    return Split(arrays[0], labels, arrays[1], arrays[2])


def pad_labels(tokens: Tokens, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label of each token, `[examples, tokens]`, and the mask. They come in the order of the file."""
    longest = int(tokens.lengths.max())
    what = f"The labels of {len(tokens):,} examples, padded to the longest one's {longest:,} tokens,"
    limits.require_token_memory(len(tokens) * longest * labels.itemsize, what, "Add --max-tokens.")
    padded = Ragged(labels[tokens.sources], tokens.lengths)[np.arange(len(tokens))]
    return padded, np.arange(longest) < tokens.lengths[:, None]


def warn_of_far_values(tokens: Any, schema: Schema, where: str) -> None:
    """Name the features and coordinates of new data that are far from those of training."""
    if not isinstance(schema, TokenSchema) or schema.ranges is None:
        return
    positions = tokens.positions(schema.options.position_origin)
    coords = positions.shape[1]
    names = schema.options.position_columns or ()
    if len(names) != coords:
        names = [" and ".join(names) or "positions"] * coords
    far = _far_values(names, positions, schema.ranges[-coords:])
    if far:
        message = f"The positions of {where} are far from those of training: {far}. Use its unit and its zero."
        if np.abs(positions / np.array(schema.options.position_unit)).max() > _MOST_UNITS:
            raise UsageError(message)
        logger.warning("%s", message)
    if schema.offsets_as_features:
        return
    far = _far_values(schema.names_as_read(), tokens.features, schema.ranges[:-coords])
    if far:
        logger.warning(
            f"{where} has values that are far from those of training: {far}. Convert them to its units or, in a file, "
            "name a code for a missing value with --missing-values."
        )


def _far_values(names: Sequence[str], values: np.ndarray, ranges: Sequence[tuple[float, float]]) -> str:
    remarks = {}
    for name, column, (low, high) in zip(names, values.T, ranges, strict=True):
        far = column[(column < low) | (column > high)]
        if far.size:
            remarks[name] = f"{name!r} has {far[np.abs(far).argmax()]:g}"
    return format_list(remarks.values())


def _prepared_features(features: np.ndarray, schema: TokenSchema) -> np.ndarray:
    """Squash, fill and centre the features, and add those that say what was measured."""
    count = features.shape[1]
    bounds = np.array([each or (-np.inf, np.inf) for each in schema.bounds or [None] * count])
    prepared = np.empty((len(features), count + len(schema.gaps)), np.float32)
    missing = np.zeros(count, int)
    for start in range(0, len(features), _BLOCK_TOKENS):
        rows = slice(start, start + _BLOCK_TOKENS)
        values = features[rows]
        absent = np.isnan(values)
        missing += absent.sum(axis=0)
        if schema.bounds is not None:
            values = squash(values, bounds.T, np.array(schema.tail_scales or 0.0))
        if schema.fills is not None:
            values = np.where(absent, schema.fills, values)
        prepared[rows, :count] = _as_float32(values - np.array(schema.centres or 0.0))
        prepared[rows, count:] = ~absent[:, list(schema.gaps)]

    missing[(bounds == UNUSED).all(axis=1)] = 0
    unmarked = int(np.delete(missing, list(schema.gaps)).sum())
    if unmarked and schema.fills is None:
        raise UsageError(
            f"{unmarked:,} feature values are missing, and this run has stored no values to stand in for them. Fill "
            "them in, or train again."
        )
    if unmarked:
        logger.warning(
            f"{unmarked:,} values are missing from features that training always had. They become the training mean."
        )
    return prepared


def _as_float32(values: np.ndarray) -> np.ndarray:
    largest = np.abs(values).max()
    if largest > np.finfo(np.float32).max:
        raise UsageError(f"The value {largest:.3g} is too large for float32. Scale the data down.")
    return values.astype(np.float32)


def grid_of(whole: Split, schema: Schema) -> tuple[int, ...] | None:
    """Return the grid whose cells the positions are, if they are small whole numbers."""
    positions: Any = whole.positions
    if not isinstance(schema, TokenSchema) or schema.geometric:
        return None
    if is_ragged(positions):
        positions = positions.source.values
    if positions.min() < 0 or (positions != np.floor(positions)).any():
        return None
    highest = positions.reshape(-1, positions.shape[-1]).max(axis=0)
    grid = tuple(int(each) + 1 for each in highest[::-1])
    return grid if math.prod(grid) <= _MOST_CELLS else None
