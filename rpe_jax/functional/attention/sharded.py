"""Attention whose examples, heads or tokens are split among devices.

Each device keeps its own queries, keys and values, and gets all of the small arrays: positions, masks and parameters.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax.functional.attention.arguments import Inputs, Options, Shape
from rpe_jax.functional.attention.biases import PositionBias
from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.fused import Attend
from rpe_jax.functional.attention.masks import MaskFunction, trace_mask
from rpe_jax.functional.attention.reduction import Leaves
from rpe_jax.functional.attention.scoring import Attended
from rpe_jax.functional.attention.tiles import Origin, PerExample
from rpe_jax.functional.positions import Positions, float_positions
from rpe_jax.functional.precision import floating
from rpe_jax.functional.sharding import varying_axes

# The name of a mesh axis, a tuple of several, or None.
AxisName = Any


class Split(NamedTuple):
    """The mesh axes over which each axis of the arrays is split, in order."""

    examples: AxisName = None
    queries: AxisName = None
    heads: AxisName = None
    keys: AxisName = None
    kv_heads: AxisName = None

    @classmethod
    def explicit(cls, q: Array, k: Array) -> "Split":
        """Follow the queries' explicit sharding. Keys that are split in another way are gathered."""
        *batch, queries, heads, _ = partitions(q)
        *_, keys, kv_heads, _ = partitions(k)
        examples = tuple(name for axis in batch for name in axis_names(axis))
        return cls(
            examples or None, queries, heads, keys if keys == queries else None, kv_heads if kv_heads == heads else None
        )

    @classmethod
    def manual(cls, inputs: Inputs, kv_heads: int | None) -> "Split":
        """Check the axes that a caller inside `shard_map` names. Every device may have all the layer's `kv_heads`."""
        _, q, k, v, _, options = inputs
        head_axis, sequence_axis = options.head_axis, options.sequence_axis
        available = jax.sharding.get_abstract_mesh().manual_axes
        for keyword, axis in ("head_axis", head_axis), ("sequence_axis", sequence_axis):
            if any(name not in available for name in axis_names(axis)):
                raise UsageError(
                    f"{keyword}={axis!r} must name a mesh axis of the jax.shard_map around this call, whose axes are "
                    f"{list(available)}. Arrays that are sharded outside shard_map need no {keyword}."
                )
        if set(axis_names(head_axis)) & set(axis_names(sequence_axis)):
            raise UsageError(f"head_axis and sequence_axis must be different mesh axes, but both have {head_axis!r}.")
        _require_split("sequence_axis", sequence_axis, q=q, k=k, v=v)
        _require_split("head_axis", head_axis, q=q)
        has_all_kv_heads = kv_heads == k.shape[-2] or is_replicated(k, head_axis)
        return cls(None, sequence_axis, head_axis, sequence_axis, None if has_all_kv_heads else head_axis)

    def whole_positions(self, name: str, given: Any, tokens: int) -> Positions:
        """Gather the positions of every device's tokens."""
        positions = given if isinstance(given, Positions) else Positions(given)
        values = float_positions(positions.values)
        whole = self._whole(name, values, tokens, -2 if values.ndim > 1 else -1)
        _require_split("sequence_axis", self.queries, **{name: values})
        return dataclasses.replace(positions, values=whole)

    def whole_options(self, options: Options, keys: int, places_keys: bool) -> Options:
        """Gather the positions, the mask and the segments of every device's keys."""
        if places_keys and options.key_positions is not None:
            options = options._replace(key_positions=self.whole_positions("key_positions", options.key_positions, keys))
        if options.mask is not None:
            options = options._replace(mask=self._whole("mask", jnp.asarray(options.mask), keys, -1))
        if options.segments is not None:
            options = options._replace(segments=self._whole("segments", jnp.asarray(options.segments), keys, -1))
        return options

    def _whole(self, name: str, given: Array, tokens: int, axis: int) -> Array:
        if given.ndim == 0 or given.shape[axis] != tokens:
            raise UsageError(
                f"Under sequence_axis, {name} must be split as the tokens are, so each device needs {tokens}, but "
                f"got {list(given.shape)}. Name the axis in its entry of in_specs."
            )
        return gathered(given, self.queries, axis)

    def own_sinks(self, given: ArrayLike, heads: int) -> Array:
        """Under `head_axis`, the sinks may be the whole layer's or this device's."""
        sinks = floating(given)
        if sinks.shape == (heads,):
            return sinks
        whole = heads * device_count(self.heads)
        if sinks.shape != (whole,):
            raise UsageError(f"sinks must hold one logit for each query head, [{whole}], got {list(sinks.shape)}.")
        return own_part(sinks, self.heads, 0)


def whole_shape(shape: Shape, token_axis: AxisName, head_axis: AxisName) -> Shape:
    """Under `shard_map`, the shape of all devices' queries or keys, from that of one device's."""
    *batch, tokens, heads, width = shape
    return *batch, tokens * device_count(token_axis), heads * device_count(head_axis), width


def is_replicated(x: Array, mesh_axis: AxisName) -> bool:
    """Tell whether every device along an axis has the same array. With `check_vma=False`, JAX does not know."""
    if device_count(mesh_axis) == 1:
        return False
    return not varying_axes(jax.lax.axis_index(mesh_axis)) <= varying_axes(x)


def _require_split(keyword: str, mesh_axis: AxisName, **arrays: Array) -> None:
    for name, x in arrays.items():
        if is_replicated(x, mesh_axis):
            raise UsageError(
                f"{keyword}={mesh_axis!r} says that {name} is split over that axis, but each device has the same "
                "array. Name the axis in its entry of shard_map's in_specs."
            )


def partitions(x: Array) -> tuple[AxisName, ...]:
    """The explicit mesh axes over which each axis of an array is split."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def axis_names(axis: AxisName) -> tuple[Any, ...]:
    if axis is None:
        return ()
    return axis if isinstance(axis, tuple) else (axis,)


def device_count(axis: AxisName) -> int:
    """Under `shard_map`, the number of devices along a mesh axis."""
    return 1 if axis is None else jax.lax.axis_size(axis)


def gathered(x: Array, mesh_axis: AxisName, axis: int) -> Array:
    """Under `shard_map`, join every device's part of an array's axis."""
    if mesh_axis is None:
        return x
    return jax.lax.all_gather(x, mesh_axis, axis=axis % x.ndim, tiled=True)


def own_part(x: Array, mesh_axis: AxisName, axis: int) -> Array:
    """Undo `gathered`."""
    if mesh_axis is None:
        return x
    size = x.shape[axis] // device_count(mesh_axis)
    return jax.lax.dynamic_slice_in_dim(x, _first_index(mesh_axis, size), size, axis)


def _first_index(mesh_axis: AxisName, size: int) -> int | Array:
    return 0 if mesh_axis is None else jax.lax.axis_index(mesh_axis) * size


def attend_on_shard(backend: Attend, split: Split, call: AttentionCall) -> Attended:
    """Under `shard_map`, attend with this device's arrays and the whole call's terms."""
    if split == Split(examples=split.examples):
        return backend(call)
    if split.heads is not None and any(isinstance(b, PositionBias) and b.reads_queries for b in call.scoring.biases):
        return _attend_with_all_heads(backend, split, call)
    sizes = call.sizes
    origin = Origin(
        _first_index(split.heads, sizes.heads),
        _first_index(split.queries, sizes.queries),
        _first_index(split.keys, sizes.keys),
    )
    if split.heads is not None and split.kv_heads is None:
        group = sizes.heads * device_count(split.heads) // sizes.kv_heads
        own = (origin.head + jnp.arange(0, sizes.heads, math.gcd(sizes.heads, group))) // group
        call = dataclasses.replace(call, k=call.k[:, :, own], v=call.v[:, :, own])
    return backend(dataclasses.replace(call, origin=origin, ring_axis=split.keys))


def _attend_with_all_heads(backend: Attend, split: Split, call: AttentionCall) -> Attended:
    """A bias that reads the queries may read those of any head."""
    k, v = (gathered(x, split.kv_heads, 2) for x in (call.k, call.v))
    call = dataclasses.replace(call, q=gathered(call.q, split.heads, 2), k=k, v=v)
    attended = attend_on_shard(backend, split._replace(heads=None, kv_heads=None), call)
    return Attended(*(own_part(x, split.heads, 2) for x in attended))


def attend_on_mesh(backend: Attend, split: Split, manual: Split, call: AttentionCall) -> Attended:
    """Deal a call's arrays out to the devices of the current mesh, and attend on each, under the `manual` split too."""
    backend = functools.partial(attend_on_shard, backend, manual)
    axes = {name for axis in split for name in axis_names(axis)}
    if not axes:
        return backend(call)

    def is_per_example(node: Any) -> bool:
        return isinstance(node, PerExample | Positions)

    def specs_of(node: Any) -> Any:
        if not is_per_example(node):
            return jax.P()
        return jax.tree.map(lambda x: jax.P() if jnp.shape(x)[:1] in ((), (1,)) else jax.P(split.examples), node)

    rows = jax.P(split.examples, split.queries, split.heads)
    columns = jax.P(split.examples, split.keys, split.kv_heads)
    specs = dataclasses.replace(jax.tree.map(specs_of, call, is_leaf=is_per_example), q=rows, k=columns, v=columns)
    passed = Leaves.where(lambda leaf: not isinstance(leaf, int | float), call)
    function = passed.restrict(functools.partial(attend_on_shard, backend, split), call)
    mapped = jax.shard_map(function, in_specs=(passed.leaves(specs),), out_specs=rows, axis_names=axes)
    return mapped(passed.leaves(call))


def explicit_mesh(tree: Any) -> Any:
    """Return the mesh of these arrays if it has explicit axes, or else None."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def with_auto_axes(attend: Callable[[Split, Inputs], Attended], inputs: Inputs) -> Attended:
    """Attend as if any explicit mesh axes were automatic, so that no step needs to know of them but by their split."""
    mesh = explicit_mesh(inputs)
    if mesh is None:
        return attend(Split(), inputs)
    split = Split.explicit(inputs.q, inputs.k)
    options = inputs.options
    if callable(options.mask_fn) and (mask_fn := with_explicit_axes(options.mask_fn, mesh)):
        inputs = inputs._replace(options=options._replace(mask_fn=mask_fn))
        split = Split()  # it cannot enter a `shard_map`, so the compiler divides the work
    rows = jax.NamedSharding(mesh, jax.P(*partitions(inputs.q)[:-1]))
    passed = Leaves.where(lambda leaf: explicit_mesh(leaf) is not None, inputs)
    function = passed.restrict(functools.partial(attend, split), inputs)
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=rows)
    return jax.jit(automatic)(passed.leaves(inputs))


def with_explicit_axes(mask_fn: MaskFunction, mesh: Any) -> MaskFunction | None:
    """Return a form of `mask_fn` that can be passed to `with_auto_axes`, or None if it needs none.

    It does if it closes over arrays of the mesh, which JAX refuses under any other type of axes.
    """
    with jax.sharding.use_abstract_mesh(mesh):
        program = trace_mask(mask_fn, jnp.zeros((1, 1), jnp.int32))
    if explicit_mesh(program.consts) is None:
        return None
    specs = [jax.typeof(constant).sharding.spec for constant in program.consts]

    @functools.partial(jax.sharding.explicit_axes, axes=mesh.explicit_axes, in_sharding=(specs, jax.P(), jax.P()))
    def explicit(constants: list[Array], queries: Array, keys: Array) -> Array:
        return jax.core.eval_jaxpr(program.jaxpr, constants, queries, keys)[0]

    return jax.tree_util.Partial(explicit, list(program.consts))
