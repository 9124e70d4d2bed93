"""A linear model on simple summaries of each example: the score that a transformer should beat."""

import warnings

import numpy as np

from rpe_jax.data import POINTS, Dataset, Split, TokenSchema, row_blocks
from rpe_jax.tasks import METRICS, Task

_PENALTIES = (10.0, 1.0, 100.0, 1000.0)  # on the squared weights. Without a validation split, the first is taken
_MOST_DEVIATIONS = 5


def score_linear_baseline(dataset: Dataset, task: Task) -> dict[str, float | None] | None:
    """Return the test metrics, or None for data or a task that has no linear baseline.

    The model is fitted on the training split, with the penalty that gives the lowest validation loss.
    """
    if dataset.train.kind is not POINTS or task.per_token:
        return None
    train, validation, test = _standardised_summaries(dataset)
    fits = []
    for penalty in _PENALTIES if len(validation) else _PENALTIES[:1]:
        with warnings.catch_warnings(action="ignore"):  # of a solver that stops early, which a baseline may
            fits.append(task.fit_linear(train, dataset.train.labels, penalty))
    if fits[0] is None:
        return None
    best = fits[0]
    if len(validation):
        losses = [METRICS["loss"].compute(task.outcomes(fit(validation), dataset.validation.labels)) for fit in fits]
        best = fits[int(np.argmin(losses))]
    return task.score(task.outcomes(best(test), dataset.test.labels))


def _standardised_summaries(dataset: Dataset) -> list[np.ndarray]:
    """Scale each split's summaries by those of training. One of a feature that was never measured becomes the mean."""
    gaps = dataset.reading.gaps if isinstance(dataset.reading, TokenSchema) else ()
    summaries = [_summaries(split, gaps) for split in dataset._splits().values()]
    train = np.ma.masked_invalid(summaries[0])
    deviation = train.std(axis=0, dtype=np.float64).filled(0)
    mean = train.mean(axis=0, dtype=np.float64).filled(0)
    scale = 1 / np.where(deviation > 1e-6 * np.abs(mean), deviation, np.inf)
    standardised = []
    for own in summaries:
        values = np.nan_to_num((own.reshape(-1, len(mean)) - mean) * scale)
        standardised.append(values.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS))
    return standardised


def _summaries(split: Split, gaps: tuple[int, ...]) -> np.ndarray:
    assert split.positions is not None
    blocks = []
    for rows in row_blocks(split.inputs):
        features = np.array(split.inputs[rows], np.float32)
        real = np.ones(features.shape[:2], bool) if split.mask is None else split.mask[rows]
        features[~real] = np.nan
        for indicator, feature in enumerate(gaps, features.shape[-1] - len(gaps)):
            features[features[..., indicator] == 0, feature] = np.nan
        with warnings.catch_warnings(action="ignore"):  # of a feature that an example never has
            blocks.append(_summarise(features, np.where(real[..., None], split.positions[rows], np.nan)))
    return np.concatenate(blocks, dtype=np.float32) if blocks else np.zeros(0)


def _summarise(features: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Both are `[examples, tokens, channels]`, with NaN for what is missing or padding."""
    tokens = np.isfinite(positions[..., :1]).sum(axis=1)
    spread = np.nanstd(positions, axis=1)
    columns = [np.nanmean(features, axis=1)]
    if features.shape[1] == 1:
        return columns[0]
    columns += [reduce(features, axis=1) for reduce in (np.nanstd, np.nanmin, np.nanmax)]
    if positions.shape[-1] > 1:
        columns.append(np.nansum(features, axis=1))  # for a molecule, its formula
    else:
        measured = np.isfinite(features)
        first = np.where(measured, positions, np.inf).argmin(axis=1, keepdims=True)
        last = np.where(measured, positions, -np.inf).argmax(axis=1, keepdims=True)
        columns += [np.take_along_axis(features, index, axis=1)[:, 0] for index in (first, last)]
    return np.hstack([*columns, np.log(tokens), np.linalg.norm(spread, axis=-1, keepdims=True)])
