"""Which column or array identifies subjects, such as patients, who must not be in two splits."""

import logging
import re
from collections.abc import Mapping

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import key_of, words_of
from rpe_jax.data.options import DataOptions

logger = logging.getLogger("rpe_jax")
_ID_WORDS = ("id", "ids", "uid", "uuid", "guid", "identifier", "number", "num", "nbr", "no", "nr")
_ID = "|".join((*_ID_WORDS, "code", "key", "name", "ref", "label", "index", "idx"))
_SUBJECTS = re.compile(
    rf"({_ID}|anon|unique|u)?(patient|pat|subject|subj|participant|person|individual|user|customer|speaker|writer"
    rf"|donor|mouse|recording)s?({_ID})?|(patient|subject)[a-z]+id|[per]id|ptid|mrn|groups"
)
# These name a subject only if they have many values.
_OWNERS = ("group", "case", "animal", "session", "scene", "video", "name", "molecule", "compound", "smiles", "inchikey")
_MANY = 10  # values. A column with fewer is a category, such as the ward, unless its name says otherwise


def names_subjects(name: str) -> bool:
    """Tell whether a name is one such as `patient`, `SubjectID` or `mrn`."""
    return _SUBJECTS.fullmatch("".join(words_of(name))) is not None and not name[-1].isdigit()


def names_an_id(name: str) -> bool:
    """Tell whether a name is a subject's, or one such as `hospital_number`, `stay_id` or `group`."""
    words = words_of(name)
    return names_subjects(name) or key_of(name) in _OWNERS or (bool(words) and words[-1] in _ID_WORDS)


def choose_subjects(columns: Mapping[str, np.ndarray], options: DataOptions, where: str) -> str | None:
    """Return the column that by its name identifies subjects, given each example's text in each column."""
    named = {name: _codes(values) for name, values in columns.items() if names_subjects(name)}
    if not named:
        features = set(map(key_of, (*(options.feature_columns or ()), *(options.category_columns or ()))))
        ids = [name for name in columns if names_an_id(name) and key_of(name) not in features]
        named = {name: _codes(columns[name]) for name in ids if "" not in columns[name]}
        named = {name: codes for name, codes in named.items() if _may_be_ids(codes)}
    shared = {name: codes for name, codes in named.items() if 1 < codes.max() + 1 < len(codes)}
    if not shared:
        return None

    chosen = min(shared, key=lambda name: shared[name].max())
    for name, codes in shared.items():
        if not _lies_within(codes, shared[chosen]):
            raise UsageError(
                f"Either {chosen!r} or {name!r} of {where} may identify subjects, who must stay in one split. Choose "
                "with --group-column, or add --group-column none if the examples are independent."
            )
    logger.info(
        "Examples with the same %r are taken for one subject's. If they are independent, add --group-column none.",
        chosen,
    )
    return chosen


def refuse_unnamed_subjects(columns: Mapping[str, np.ndarray], labels: np.ndarray, where: str) -> None:
    """Refuse a column with many values whose examples share their label, as those of one patient do."""
    if not columns:
        return
    _, labels, label_counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    for name, values in columns.items():
        present = values != ""
        codes = _codes(values[present])
        own = labels.ravel()[present]
        count = codes.max(initial=0) + 1
        if not _may_be_ids(codes) or (count == len(label_counts) and _lies_within(own, codes)):  # the label, reworded
            continue
        if _gives_label_away(codes, own) and not _is_measurement(values[present], codes, own):
            raise UsageError(
                f"In {where}, examples with the same {name!r} have the same label: {len(codes):,} examples share "
                f"{count:,} values. If it identifies a subject, add --group-column {name!r}, or the test split is "
                "scored on subjects that training has seen. If not, add --group-column none."
            )


def _codes(values: np.ndarray) -> np.ndarray:
    texts, codes = np.unique(values, return_inverse=True)
    return np.unique([key_of(text) for text in texts.tolist()], return_inverse=True)[1][codes]


def _may_be_ids(codes: np.ndarray) -> bool:
    """Tell whether a column has many values, of which none is as common as a usual count or a placeholder is."""
    counts = np.bincount(codes)
    return len(counts) >= _MANY and 5 * counts.max() <= len(codes)


def _lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Tell whether examples with one `inner` code all have one `outer` code."""
    return np.unique([inner, outer], axis=1).shape[1] == len(np.unique(inner))


def _chance_to_differ(labels: np.ndarray) -> float:
    return 1 - float(np.square(np.bincount(labels) / len(labels)).sum())


def _gives_label_away(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether examples with one code differ in their label far less often than others, and not by chance."""
    from scipy.stats import binom

    # In the file's order, the labels of a sorted file would agree under any code.
    shuffled = np.random.RandomState(0).permutation(len(codes))
    order = shuffled[np.argsort(codes[shuffled], kind="stable")]
    share_a_code = np.diff(codes[order]) == 0
    differing = np.count_nonzero(np.diff(labels[order])[share_a_code])
    pairs = np.count_nonzero(share_a_code)
    chance = _chance_to_differ(labels)
    return bool(differing < pairs * chance / 4 and binom.cdf(differing, pairs, chance) < 1e-4)


def _is_measurement(values: np.ndarray, codes: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether nearby numbers share their label too, as ages do. Ids come in runs, or are evenly used."""
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    try:
        numbers = [float(text.replace(",", ".")) for text in values[firsts].tolist()]
    except ValueError:
        return False
    in_runs = np.count_nonzero(np.diff(codes)) < len(counts)
    if in_runs or not np.ptp(counts):
        return False
    by_number = labels[firsts[np.argsort(numbers)]]
    return bool((np.diff(by_number) != 0).mean() < _chance_to_differ(labels) / 2)
