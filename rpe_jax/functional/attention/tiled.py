"""Attention one tile at a time, with an online softmax, in memory that is linear in the tokens.

Derivatives work each tile's weights out again, relative to the final row maxima.

Source: Dao et al., FlashAttention, arXiv 2205.14135.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.neighbours import NeighbourWalk, pays_to_sort
from rpe_jax.functional.attention.reduction import Operands, Reduction, Walk, tangent_of_sum
from rpe_jax.functional.attention.scoring import Attended, Sums, Visibility
from rpe_jax.functional.attention.tiles import Origin, Tile
from rpe_jax.functional.attention.tiling import GridWalk, Needs, is_decoding
from rpe_jax.functional.sharding import may_be_sharded, varying_alike


def tiled_attention(call: AttentionCall, *, one_tile: bool = False) -> Attended:
    """Attend. With `one_tile`, all the logits of this device's queries and keys are held at once."""
    sizes = call.sizes
    visibility = call.scoring.visibility
    whole_batch = one_tile or may_be_sharded(call.q) or jax.export.is_symbolic_dim(sizes.batch)
    needs = Needs(sizes, bool(call.scoring.biases), whole_batch, one_tile)
    call = call.with_encoded_queries(call.whole_tile)
    # In decoding each tile encodes its own keys, so that skipped ones cost nothing.
    if not is_decoding(sizes) or call.ring_axis is not None or _sorts(needs, visibility):
        call = call.with_encoded_keys(call.whole_tile)
    if call.ring_axis is None:
        return _attend(_walk(needs, visibility, call.origin), call)
    return _attend(RingWalk(visibility, call.origin, call.ring_axis, needs), call)


def _sorts(needs: Needs, visibility: Visibility) -> bool:
    return visibility.radius is not None and pays_to_sort(needs.sizes) and not needs.one_tile


def _walk(needs: Needs, visibility: Visibility, origin: Origin) -> Walk:
    """Choose the tiles of one device's queries and the keys that it holds."""
    if _sorts(needs, visibility):
        return NeighbourWalk.of(needs.sizes, visibility, origin)
    return GridWalk.of(needs, visibility, origin)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RingWalk:
    """Ring attention: the queries stay on their devices, and the keys and values visit each along a mesh axis in turn.

    In a derivative, their tangents or gradients travel with them, and are home again after a whole round.

    Source: Liu et al., Ring Attention, arXiv 2310.01889.
    """

    visibility: Visibility
    origin: Origin
    axis: Hashable = dataclasses.field(metadata={"static": True})
    needs: Needs = dataclasses.field(metadata={"static": True})

    def reduce(self, reduction: Reduction, operands: Operands, totals: Operands) -> Operands:
        devices = jax.lax.axis_size(self.axis)
        keys = self.needs.sizes.keys
        to_next = [(device, (device + 1) % devices) for device in range(devices)]

        def passed_on(held: Operands) -> Operands:
            return held._replace(columns=jax.lax.ppermute(held.columns, self.axis, to_next))

        def step(passes: Array, state: tuple[object, Operands]) -> tuple[object, Operands]:
            columns, totals = state
            held = operands._replace(columns=columns)
            first_key = (self.origin.key - passes * keys) % (devices * keys)
            walk = _walk(self.needs, self.visibility, self.origin._replace(key=first_key))
            totals = walk.reduce(reduction, held, totals)
            return passed_on(held).columns, passed_on(totals)

        return jax.lax.fori_loop(0, devices, step, (operands.columns, totals))[1]


@jax.jit
def _attend(walk: Walk, call: AttentionCall) -> Attended:
    terms = dataclasses.replace(call, q=None, k=None, v=None)
    return _online_softmax(walk, Operands(call.q, (call.k, call.v), terms)).attended()


def _tile_sums(operands: Operands, tile: Tile, row_max: Array | None = None) -> Sums:
    q, (k, v), terms = operands
    return dataclasses.replace(terms, q=q, k=k, v=v).sums(tile, row_max)


@jax.custom_jvp
def _online_softmax(walk: Walk, operands: Operands) -> Sums:
    q, (_, v), _ = operands
    zeros = jnp.zeros_like(q[..., :1])
    numerator = jnp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    start, _ = varying_alike((Sums(numerator, zeros, zeros + jnp.finfo(q.dtype).min), q))
    reduction = Reduction(lambda part, tile: Operands(_tile_sums(part, tile), (), ()), Sums.merged)
    return walk.reduce(reduction, operands, Operands(start, (), ())).rows


def _online_softmax_jvp(primals: tuple[Walk, Operands], tangents: tuple[Any, Operands]) -> tuple[Sums, Sums]:
    walk, operands = primals
    sums = _online_softmax(walk, operands)

    def at_final_max(part: Operands, tile: Tile) -> Operands:
        q, row_max = part.rows
        numerator, denominator, _ = _tile_sums(part._replace(rows=q), tile, row_max)
        return Operands((numerator, denominator), (), ())

    operands = operands._replace(rows=(operands.rows, jax.lax.stop_gradient(sums.row_max)))
    types = Operands((jax.typeof(sums.numerator), jax.typeof(sums.denominator)), (), ())
    numerator, denominator = tangent_of_sum(at_final_max, walk, operands, tangents[1], types).rows
    return sums, Sums(numerator, denominator, jnp.zeros_like(sums.row_max))


_online_softmax.defjvp(_online_softmax_jvp, symbolic_zeros=True)
