"""Turns what differs between a study's runs into arguments, so that they share their compiled programs.

A fold's statistics are taken out of its preprocessing and its task. A sparse S is held as a dense one, whose other
entries are zero and get no gradient.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool

from rpe_jax.data import Preprocessing
from rpe_jax.encodings import Cayley, Encoding, SparseCayley, encoding, join, parts_of
from rpe_jax.nn import PositionalModule, VisionTransformer
from rpe_jax.tasks import Task

_STATISTICS = ("mean", "std", "class_weights")  # the fields that are fitted to a training split
Holder = TypeVar("Holder", bound=Preprocessing | Task | None)


class Statistics(NamedTuple):
    """The fitted fields of a preprocessing and of a task, as arrays."""

    preprocessing: dict[str, Any]
    task: dict[str, Any]

    @classmethod
    def of(cls, preprocessing: Preprocessing, task: Task | None) -> Self:
        return cls(_statistics_of(preprocessing), _statistics_of(task))

    def bind(self, preprocessing: Preprocessing, task: Holder) -> tuple[Preprocessing, Holder]:
        """Return copies that hold these arrays, for use within a traced program."""
        traceable = _TracedPreprocessing(**vars(preprocessing))
        return _with_fields(traceable, self.preprocessing), _with_fields(task, self.task)


class _TracedPreprocessing(Preprocessing):
    def normalised(self, inputs: Array | np.ndarray) -> Array:
        x = jnp.asarray(inputs, jnp.float32)
        return (x - jnp.array(self.mean, ndmin=x.ndim)) * (1 / jnp.array(self.std, ndmin=x.ndim))


def without_statistics(holder: Holder) -> Holder:
    """Return a copy that is equal for all folds. It has ones in place of its statistics."""
    return _with_fields(holder, {name: (1.0,) * len(values) for name, values in _statistics_of(holder).items()})


def _statistics_of(holder: Preprocessing | Task | None) -> dict[str, np.ndarray]:
    fields = {name: getattr(holder, name, None) for name in _STATISTICS}
    return {name: np.array(values, np.float32) for name, values in fields.items() if values is not None}


def _with_fields(holder: Any, fields: dict[str, Any]) -> Any:
    if not fields:
        return holder
    changed = copy.copy(holder)
    vars(changed).update(fields)
    return changed


@dataclasses.dataclass(frozen=True)
class SparsePatterns:
    """Which entries of each dense S are learned, by the parameter's path.

    Its methods take trees of parameters, and an optimiser's states, whose paths end with those of the parameters.
    """

    masks: dict[str, Bool[np.ndarray, " entries"]] = dataclasses.field(default_factory=dict)

    def of_leaves(self, tree: Any) -> list[np.ndarray | None]:
        """Return each leaf's mask, or None if it is no S."""
        return [self._mask_at(path) for path, _ in jax.tree.leaves_with_path(tree)]

    def to_sparse(self, tree: Any) -> Any:
        return self._map(lambda dense, mask: np.compress(mask, dense, axis=-1), tree)

    def to_dense(self, tree: Any) -> Any:
        return self._map(_scattered, tree)

    def _map(self, function: Callable[[Any, np.ndarray], np.ndarray], tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(leaves, self.of_leaves(tree), strict=True)
        return structure.unflatten([leaf if mask is None else function(leaf, mask) for leaf, mask in pairs])

    def _mask_at(self, path: tuple[Any, ...]) -> np.ndarray | None:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return next((mask for ending, mask in self.masks.items() if f".{name}".endswith(f".{ending}")), None)


def dense_encoding(spec: str | Encoding) -> Encoding:
    """Return the encoding with `cayley` in place of `sparse-cayley`."""
    return join([part._dense() if type(part) is SparseCayley else part for part in parts_of(encoding(spec))])


def make_dense(model: nnx.Module) -> SparsePatterns:
    """Change a `sparse-cayley` model, in place, into the `cayley` model with the same outputs."""
    if not isinstance(model, VisionTransformer):
        return SparsePatterns()
    masks = {}
    for path, module in nnx.iter_graph(model):
        if isinstance(module, PositionalModule):
            for name, mask in _make_module_dense(module).items():
                masks[".".join(map(str, (*path, "stored", "leaves", name)))] = mask
    if masks:
        model.encoding = dense_encoding(model.encoding)
        model.config = dataclasses.replace(model.config, encoding=dense_encoding(model.config.encoding))
    return SparsePatterns(masks)


def _make_module_dense(module: PositionalModule) -> dict[str, np.ndarray]:
    parts = parts_of(module.encoding)
    for index, part in enumerate(parts):
        name = "skew" if len(parts) == 1 else f"{index}_skew"
        if (type(part) is Cayley or type(part) is SparseCayley) and name in module.stored.leaves:
            mask = part._pattern(module.dims)
            skew = module.stored.leaves[name]
            if type(part) is SparseCayley:
                skew.set_value(jax.device_put(_scattered(skew.get_value(), mask)))
                module.encoding = dense_encoding(module.encoding)
            return {name: mask}
    return {}


def _scattered(entries: Any, mask: np.ndarray) -> np.ndarray:
    dense = np.zeros((*entries.shape[:-1], len(mask)), entries.dtype)
    dense[..., mask] = entries
    return dense
