"""Temperature scaling (Guo et al., 2017) that holds with a dozen validation examples.

Logits are scaled about the training frequencies, so a scale of 0 gives the constant prediction. The scale is a
posterior mean and not a maximum, which a few right answers would send to infinity. Its prior favours logits near the
constant's, with a heavy tail, so confidence needs evidence. With many examples the prior has no say.
"""

from typing import NamedTuple

import numpy as np

_SCALES = np.linspace(0, 4, 161)
_MOST_LOGITS = 2**20
# The prior is (1 + spread / 0.5)^-4 on the spread of the scaled logits, times a half-normal on the scale.
_USUAL_SPREAD = 0.5
_TAIL = 4
_SCALE_DEVIATION = 0.7


class Calibration(NamedTuple):
    """The calibrated logits are `scale * logits + shift`."""

    scale: float
    shift: np.ndarray


def fit_scale(probabilities: np.ndarray, frequencies: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The first two are `[targets, classes]`, of the model and of the constant. The others have a value a target."""
    from scipy.special import log_softmax, softmax

    rows = slice(None, None, -(-probabilities.size // _MOST_LOGITS))
    constant = np.log(frequencies[rows])
    evidence = np.log(probabilities[rows].clip(1e-30)) - constant
    spread = np.sqrt(evidence.var(axis=1).mean())
    log_posterior = -_TAIL * np.log1p(_SCALES * spread / _USUAL_SPREAD) - (_SCALES / _SCALE_DEVIATION) ** 2 / 2
    for index, scale in enumerate(_SCALES):
        logs = np.take_along_axis(log_softmax(constant + scale * evidence, axis=1), labels[rows, None], axis=1)
        log_posterior[index] += len(logs) * np.average(logs[:, 0], weights=weights[rows])
    return float(softmax(log_posterior) @ _SCALES)
