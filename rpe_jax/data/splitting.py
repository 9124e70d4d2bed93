"""Which examples are trained on, validated on and tested on. Those that are related stay in one split."""

import hashlib
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Integer

from rpe_jax._errors import UsageError
from rpe_jax._names import key_of
from rpe_jax._text import format_list
from rpe_jax.data.identities import hash_images, hash_tokens
from rpe_jax.data.options import task_of
from rpe_jax.data.points.scaling import with_unit_and_origin
from rpe_jax.data.readers.reader import LEFT_OUT, ROLES, TEST, TRAIN, VALIDATION, Collection
from rpe_jax.data.schema import Schema, TokenSchema

logger = logging.getLogger("rpe_jax")
IF_INDEPENDENT = "If the examples are independent, add --group-column none."
_LEAST_SOURCES = {"folders": 5, "files": 3}  # to split by. Fewer folders are classes, or parts of an archive
_LEAST_SOURCES_A_CLASS = {"folders": 5, "files": 2}
TEST_SEED = -1  # no seed of the user's changes the test split


class Related(NamedTuple):
    """Examples in groups that each stay in one split.

    Attributes:
        roles: as the data names them, but `LEFT_OUT` for a copy of an example that is in a later split.
        groups: each example's, counted from 0. None if no two examples are related.
        unit: what the groups are called in messages.
    """

    roles: np.ndarray
    groups: np.ndarray | None = None
    unit: str = "examples"


def find_related(found: Collection, roles: np.ndarray, classes: np.ndarray, schema: Schema, name: str) -> Related:
    """Join the examples that share a subject, or else a source, and those that are copies.

    `roles` are the splits that the data names. `classes` has each example's class, or zeros for another task.
    """
    if schema.options.independent:
        return Related(roles)
    related = Related(roles)
    if found.groups is not None:
        related = _by_subject(found.groups, roles, schema, name)
    if schema.revision == 1:
        return related
    if found.groups is None and found.files is not None:
        related = _by_source(found.files, roles, classes, schema)
    return _with_copies(related, _copies(found, schema), name)


def subject_codes(names: np.ndarray, schema: Schema) -> np.ndarray:
    """Number the subjects in the order of their names, however each is spelt."""
    names, codes = np.unique(names, return_inverse=True)
    if schema.spellings == "keep":
        return codes
    _, firsts, by_key = np.unique([key_of(name) for name in names.tolist()], return_index=True, return_inverse=True)
    return np.unique(firsts[by_key], return_inverse=True)[1][codes]


def _by_subject(names: np.ndarray, roles: np.ndarray, schema: Schema, name: str) -> Related:
    groups = subject_codes(names, schema)
    _, firsts = np.unique(groups, return_index=True)
    crossing = np.unique(groups[roles != roles[firsts][groups]])
    column = schema.options.group_column
    if crossing.size:
        raise UsageError(
            f"The splits that {name} names put one {column!r} on two sides: "
            f"{format_list(map(repr, names[firsts[crossing]].tolist()))}. Fix them, or name no splits. "
            + IF_INDEPENDENT
        )
    return Related(roles, groups, f"groups in {column!r}")


def _by_source(files: Sequence[str], roles: np.ndarray, classes: np.ndarray, schema: Schema) -> Related:
    """Keep a folder's examples together, or else a file's, where there are enough of these to draw splits from."""
    drawn = roles == TRAIN
    folds = schema.options.fold[1] if schema.options.fold else 0
    for unit, paths in ("folders", list(map(os.path.dirname, files))), ("files", files):
        _, codes = np.unique(paths, return_inverse=True)
        _, sizes = np.unique(codes[drawn], return_counts=True)
        least = max(_LEAST_SOURCES[unit], _LEAST_SOURCES_A_CLASS[unit] * len(np.unique(classes)), folds + 2)
        if sizes.max() == 1:
            break
        if len(sizes) >= least and 2 * sizes.max() <= sizes.sum():
            _, groups = np.unique(codes * len(ROLES) + roles, return_inverse=True)  # a named split may cut a file
            return Related(roles, groups, unit)
        if unit == "files" and len(sizes) > 1:
            logger.info("There are too few files to keep each in one split, so their examples are drawn one by one.")
    return Related(roles)


def _copies(found: Collection, schema: Schema) -> np.ndarray:
    """Return a number for each example, which is equal for copies."""
    inputs = found.inputs
    if not isinstance(schema, TokenSchema):
        return np.unique(hash_images(inputs), return_inverse=True)[1]
    for features in inputs.features[:, :1], inputs.features:  # one feature often tells all examples apart
        if len(np.unique(hash_tokens(features, inputs.offsets[:, :0], inputs.lengths))) == len(inputs):
            return np.arange(len(inputs))
    positions = inputs.positions(with_unit_and_origin(inputs, np.arange(len(inputs)), schema).options.position_origin)
    with np.errstate(over="ignore"):
        positions = positions.astype(np.float32)  # so that a shift's rounding does not hide a copy
    return np.unique(hash_tokens(inputs.features, positions, inputs.lengths), return_inverse=True)[1]


def _with_copies(related: Related, copies: np.ndarray, name: str) -> Related:
    count = copies.max() + 1
    if count in (1, len(copies)):  # inputs that are all the same tell nothing of any label
        return related
    last_role = np.zeros(count, int)
    np.maximum.at(last_role, copies, related.roles)
    roles = np.where(related.roles == last_role[copies], related.roles, LEFT_OUT)
    if TRAIN not in roles:
        logger.warning("The splits that %s names hold the same examples, so new ones are drawn from those.", name)
        roles[roles != LEFT_OUT] = TRAIN
    left_out = np.count_nonzero(roles == LEFT_OUT)
    if left_out:
        logger.info("%s examples of %s are left out, since a later split has a copy of each.", f"{left_out:,}", name)

    # A copy that is left out must not tie its own subject to a subject of another split.
    copies = np.where(roles == LEFT_OUT, count + np.arange(len(copies)), copies)
    given = np.arange(len(copies)) if related.groups is None else related.groups
    groups = _components(given, copies)
    largest = np.bincount(groups).max()
    if 4 * largest > len(groups) and largest > max(2 * np.bincount(given).max(), 10):
        if related.groups is not None:
            logger.info("Equal inputs are so common in %s that they are not taken for copies.", name)
            return related
        raise UsageError(
            f"{largest:,} of the {len(groups):,} examples of {name} have the same inputs. If they are copies, remove "
            f"them. {IF_INDEPENDENT}"
        )
    unit = "distinct examples" if related.groups is None else f"{related.unit}, joined by any copies"
    return Related(roles, groups, unit)


def _components(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Return the groups, with those that hold copies of one example joined."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = groups.max() + 1
    size = count + copies.max() + 1
    edges = coo_array((np.ones(len(groups), bool), (groups, count + copies)), shape=(size, size))
    _, components = connected_components(edges, directed=False)
    return components[groups]


def assign_roles(
    related: Related, strata: np.ndarray, schema: Schema, validation_fraction: float, name: str
) -> np.ndarray:
    """Keep the splits that the data names, and draw the others from its training examples, a group at a time."""
    roles = related.roles.copy()
    if related.groups is None:
        return _assign(roles, strata, schema, validation_fraction, name, related.unit)

    kept = roles != LEFT_OUT
    _, firsts, groups = np.unique(related.groups[kept], return_index=True, return_inverse=True)
    group_strata = _rarest_strata(strata[kept], groups)
    if task_of(schema.options).numeric and np.bincount(group_strata).max() < 10 and schema.revision > 1:
        group_strata[:] = 0  # a few groups cannot cover each range of the targets in each split
    assigned = _assign(roles[kept][firsts], group_strata, schema, validation_fraction, name, related.unit)
    if validation_fraction and VALIDATION not in assigned:
        raise _too_few(name, related.unit, len(firsts), "validation")
    logger.info("Each of the %s %s stays in one split.", f"{len(firsts):,}", related.unit)
    roles[kept] = assigned[groups]
    return roles


def _rarest_strata(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each group's rarest stratum, so that every split gets its share of the rare ones."""
    _, strata, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rank = np.argsort(np.argsort(counts, kind="stable"))
    rarest = np.full(groups.max() + 1, len(counts))
    np.minimum.at(rarest, groups, rank[strata])
    return rarest


def _assign(
    roles: np.ndarray, strata: np.ndarray, schema: Schema, validation_fraction: float, name: str, unit: str
) -> np.ndarray:
    """Give a role to each example or group, as `unit` calls them."""
    fraction = schema.options.test_fraction
    if TEST in roles and fraction is not None:
        raise UsageError(f"{name} has a test split of its own, so --test-fraction does not apply. Leave it out.")
    if schema.options.fold is not None:
        index, count = schema.options.fold
        if len(roles) < count:
            raise _too_few(name, unit, len(roles), f"each of {count} folds")
        _move(roles, strata, stratified_kfold(strata, count=count, seed=TEST_SEED) == index, TEST)
    elif fraction is not None:
        _draw(roles, strata, TEST, fraction, TEST_SEED)
    elif TEST not in roles:
        logger.info("%s has no test split, so its validation split serves as one.", name)
        roles[roles == VALIDATION] = TEST
    if TEST not in roles:
        raise _too_few(name, unit, len(roles), "testing")
    if VALIDATION not in roles:
        _draw(roles, strata, VALIDATION, validation_fraction, schema.split_seed)
    return roles


def _draw(roles: np.ndarray, strata: np.ndarray, role: int, fraction: float, seed: int) -> None:
    pool = strata[roles == TRAIN]
    if len(pool) > 1:
        _move(roles, strata, hold_out(pool, fraction=fraction, seed=seed), role)


def _move(roles: np.ndarray, strata: np.ndarray, chosen: np.ndarray, role: int) -> None:
    """Move the chosen ones among the training examples into another split, but never a stratum's last."""
    pool = np.flatnonzero(roles == TRAIN)
    present, firsts = np.unique(strata[pool], return_index=True)
    chosen[firsts[~np.isin(present, strata[pool][~chosen])]] = False
    roles[pool[chosen]] = role


def _too_few(name: str, unit: str, count: int, purpose: str) -> UsageError:
    message = (
        f"{name} has too few {unit} to hold any out for {purpose}: it has {count:,}, and needs several of each kind. "
        "Add some, or check that the right columns are used."
    )
    if unit != "examples":
        message += f" {IF_INDEPENDENT}"
    return UsageError(message)


def hold_out(labels: Integer[np.ndarray, " n"], *, fraction: float, seed: int) -> Bool[np.ndarray, " n"]:
    """Mark `round(fraction * n)` examples, each class's share of them being right to within one example.

    A positive fraction marks at least one example and never all. The choice comes from SHAKE-128 and not
    from NumPy's generators, whose streams may change between releases.

    Example:
        >>> labels = np.repeat([0, 1], [30, 10])
        >>> np.bincount(labels[hold_out(labels, fraction=0.2, seed=0)]).tolist()
        [6, 2]
    """
    n = len(labels)
    held = np.zeros(n, bool)
    if fraction == 0:
        return held
    if n < 2:
        raise UsageError(
            f"A validation split cannot be taken from {n} training example. "
            "Add examples, or set the validation fraction to 0."
        )
    total = min(max(round(fraction * n), 1), n - 1)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    quota, remainder = np.divmod(counts.astype(np.int64) * total, n)
    # What rounding down leaves over goes to the largest remainders, and last to a class that it would empty.
    claims = np.lexsort((-remainder, quota + 1 == counts, remainder == 0))
    quota[claims[: total - quota.sum()]] += 1

    rank_in_class = np.arange(n) - np.repeat(np.cumsum(counts) - counts, counts)
    held[_shuffled_within(classes, seed)] = rank_in_class < np.repeat(quota, counts)
    return held


def stratified_kfold(strata: Integer[np.ndarray, " n"], *, count: int, seed: int) -> Integer[np.ndarray, " n"]:
    """Return each example's fold. The folds' sizes, and their shares of each stratum, differ by one at most.

    Example:
        >>> np.bincount(stratified_kfold(np.repeat([0, 1], [7, 3]), count=3, seed=0)).tolist()
        [4, 3, 3]
    """
    folds = np.zeros(len(strata), int)
    folds[_shuffled_within(strata, seed)] = np.arange(len(strata)) % count
    return folds


def _shuffled_within(strata: np.ndarray, seed: int) -> np.ndarray:
    """Return the examples' indices by stratum, and within each in a seeded order."""
    lots = np.frombuffer(hashlib.shake_128(f"split {seed}".encode()).digest(8 * len(strata)), "<u8")
    return np.lexsort((lots, strata))
