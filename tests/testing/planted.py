"""Encodings as users write them: a few that are right, and one for each mistake that the checker must find."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import rpe_jax
from rpe_jax import Encoding
from rpe_jax.encodings import Cayley, Folded, RoPEMixed
from rpe_jax.functional.orthogonal import apply_basis


def values(positions):
    return rpe_jax.as_positions(positions).values


def like(x, table):
    return jnp.broadcast_to(table, (*x.shape[: x.ndim - table.ndim], *table.shape))


class HandRope(Encoding):
    """Axial RoPE in the half layout, written out."""

    def angles(self, x, positions):
        speeds = 100 ** -np.linspace(0, 1, x.shape[-1] // 4)
        at = self.read(values(positions))
        return jnp.einsum("...c,p->...cp", at, speeds).reshape(*at.shape[:-1], -1)

    def read(self, at):
        return at

    def table(self, x, angles):
        return like(x, jnp.tile(angles, 2)[..., None, :])

    def rotate(self, params, x, positions):
        angles, (a, b) = self.table(x, self.angles(x, positions)), jnp.split(x, 2, axis=-1)
        return (x * jnp.cos(angles) + jnp.concatenate([-b, a], axis=-1) * jnp.sin(angles)).astype(x.dtype)


class Gaussian(Encoding):
    """A bias around a learned offset, with a positive width."""

    def init_attention(self, key, dims):
        return {"centre": jnp.zeros((dims.num_heads, dims.coords)), "width": jnp.full(dims.num_heads, 0.05)}

    def offsets(self, here, there):
        here, there = jnp.broadcast_arrays(values(here)[..., :, None, :], values(there)[..., None, :, :])
        return there - here

    def bias(self, params, q, query_positions, key_positions):
        offsets = self.offsets(query_positions, key_positions)[..., None, :, :, :]
        squares = ((offsets - like(offsets, params["centre"][:, None, None])) ** 2).sum(axis=-1)
        return -squares * like(squares, jnp.sqrt(params["width"])[:, None, None])


class Waves(Encoding):
    def angles(self, at, width):
        return at @ np.random.default_rng(0).normal(size=(at.shape[-1], width)).astype(np.float32)

    def embed(self, params, tokens, positions):
        return tokens + like(tokens, jnp.sin(self.angles(values(positions), tokens.shape[-1]))).astype(tokens.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WrongOrder(Cayley):
    def rotate(self, params, x, positions):
        return apply_basis(self.basis(params), rpe_jax.apply_rope(x, positions, self.frequencies(params)))


class SlantedBasis(Cayley):
    def basis(self, params):
        return 1.01 * super().basis(params)


class TransposedFold(Cayley):
    def fold(self, params):
        basis, *rest = super().fold(params)
        return Folded(basis.mT, *rest)


class MixedLayouts(HandRope):
    def table(self, x, angles):
        return like(x, jnp.repeat(angles, 2, axis=-1)[..., None, :])


class HalfAngles(HandRope):
    def angles(self, x, positions):
        return super().angles(x, positions).astype(jnp.bfloat16).astype(jnp.float32)


class AnglesInInputDtype(HandRope):
    def angles(self, x, positions):
        return super().angles(x, positions).astype(x.dtype)


class HalfWaves(Waves):
    def angles(self, at, width):
        return super().angles(at, width).astype(jnp.bfloat16)


class Widens(HandRope):
    def rotate(self, params, x, positions):
        return super().rotate(params, x, positions).astype(jnp.float32)


class DeadParameter(RoPEMixed):
    def init_attention(self, key, dims):
        return super().init_attention(key, dims) | {"spare": jnp.ones(3)}


class StoppedGradient(Gaussian):
    def bias(self, params, *arguments):
        return super().bias(params | {"width": jax.lax.stop_gradient(params["width"])}, *arguments)


class HeadsForTokens(HandRope):
    def table(self, x, angles):
        return like(x, jnp.tile(angles, 2)[..., None, :, :])


class ReshapeForTranspose(HandRope):
    def rotate(self, params, x, positions):
        *batch, tokens, heads, head_dim = x.shape
        return super().rotate(params, x.reshape(*batch, heads, tokens, 1, head_dim), positions).reshape(x.shape)


class ReadsXTwice(HandRope):
    def read(self, at):
        return at[..., np.array([0, 0])]


class ReadsTheSum(HandRope):
    def read(self, at):
        return at + at[..., ::-1]


class Centred(HandRope):
    def read(self, at):
        return at - at.mean(axis=-2, keepdims=True)


class FirstExampleOnly(HandRope):
    def read(self, at):
        return at[0] if at.ndim == 3 else at


class TransposedBias(Gaussian):
    def bias(self, *arguments):
        return super().bias(*arguments).mT


class ReshapedBias(Gaussian):
    def offsets(self, here, there):
        offsets = super().offsets(here, there)
        return offsets.swapaxes(-2, -3).reshape(offsets.shape)


class BareNorm(Gaussian):
    def offsets(self, here, there):
        offsets = super().offsets(here, there)
        return offsets + jnp.linalg.norm(offsets, axis=-1, keepdims=True)


class FalseClaim(Waves):
    relative = True


class UsesNumPy(HandRope):
    def read(self, at):
        return np.asarray(at)


class DiffersWhenTraced(HandRope):
    def read(self, at):
        return 2 * at if isinstance(at, jax.core.Tracer) else at


class NeedsABatch(HandRope):
    def rotate(self, params, x, positions):
        _batch, _tokens, _heads, _head_dim = x.shape
        return super().rotate(params, x, positions)


class OnlyArrays(HandRope):
    def rotate(self, params, x, positions):
        return super().rotate(params, x, positions[...])


class OnlyPositions(HandRope):
    def rotate(self, params, x, positions):
        return super().rotate(params, x, positions.values)


class IntegerParameter(HandRope):
    def init_attention(self, key, dims):
        return {"mask": jnp.arange(3)}


class Raises(HandRope):
    def init_attention(self, key, dims):
        raise KeyError("oops")


class OnALine(Encoding):
    def rotate(self, params, x, positions):
        return rpe_jax.apply_rope(x, positions, 0.5 ** np.arange(x.shape[-1] // 2))


class UnshardedLoop(HandRope):
    def read(self, at):
        return jax.lax.scan(lambda total, _: (total + at / 2, None), jnp.zeros(at.shape), length=2)[0]
