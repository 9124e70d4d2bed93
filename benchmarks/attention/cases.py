"""One attention problem, and our program for it: the output, and the gradients of q, k, v and the encoding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpe_jax import Dims, encoding
from rpe_jax.functional.attention import Implementation
from rpe_jax.functional.attention.tiling import spare_cores


class Case(NamedTuple):
    encoding: str
    heads: int
    head_dim: int
    causal: bool
    tokens: int
    batch: int
    dtype: str
    coords: int = 1
    gradient: bool = True

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.tokens, self.heads, self.head_dim

    @property
    def flops(self) -> float:
        """Two products of the visible pairs forward, and five backward, of which one finds the logits again."""
        pairs = self.tokens * (self.tokens + 1) / 2 if self.causal else self.tokens**2
        return (7 if self.gradient else 2) * 2 * self.batch * self.heads * pairs * self.head_dim

    def positions(self) -> np.ndarray:
        """[tokens, coords]: along a line, or at random in a cube with a density of one."""
        if self.coords == 1:
            return np.arange(self.tokens, dtype=np.float32)[:, None]
        points = np.random.default_rng(0).random((self.tokens, self.coords), np.float32)
        return points * self.tokens ** (1 / self.coords)

    def arrays(self) -> list[np.ndarray]:
        """Random queries, keys and values, and a gradient for the output."""
        return list(np.random.default_rng(0).standard_normal((4, *self.shape), np.float32))


class Contestant(NamedTuple):
    """A call to time, and the bytes that it needs beside q, k, v, the output and their gradients."""

    call: Callable[[], Any]
    working_bytes: int | None


def our_contestant(case: Case, implementation: Implementation | None) -> Contestant:
    """`Encoding.attend` under a plain `jax.jit`, with no compiler option."""
    enc = encoding(case.encoding)
    dims = Dims(case.heads, case.head_dim, case.coords, grid=(case.tokens,) if case.coords == 1 else None)
    params = jax.jit(enc.init_attention)(jax.random.key(0), dims)
    arrays = [jnp.asarray(x, case.dtype) for x in case.arrays()]
    positions = jnp.asarray(case.positions())

    def value_and_gradients(params: Any, arrays: list[jax.Array], positions: jax.Array) -> Any:
        def attend(params: Any, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return enc.attend(params, q, k, v, positions, causal=case.causal, implementation=implementation)

        if not case.gradient:
            return attend(params, *arrays[:3])
        output, pull_back = jax.vjp(attend, params, *arrays[:3])
        return output, pull_back(arrays[3])

    return _compiled(case, value_and_gradients, params, arrays, positions)


def stock_contestant(case: Case) -> Contestant:
    """`jax.nn.dot_product_attention` at its fastest, with the encoding's own rotation, and its bias as an array."""
    enc = encoding(case.encoding)
    params = jax.jit(enc.init_attention)(jax.random.key(0), Dims(case.heads, case.head_dim, case.coords))
    arrays = [jnp.asarray(x, case.dtype) for x in case.arrays()]
    positions = jnp.asarray(case.positions())
    bias = jax.jit(enc.bias)(params, arrays[0], positions, positions)
    if bias is not None:
        bias = jnp.expand_dims(bias, range(4 - bias.ndim)).astype(case.dtype)
    is_fused = jax.default_backend() == "gpu" and case.dtype != "float32"

    def value_and_gradients(params: Any, arrays: list[jax.Array], positions: jax.Array, bias: jax.Array | None) -> Any:
        def attend(params: Any, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            q, k = (enc.rotate(params, x, positions) for x in (q, k))
            padding = [(0, 0), (0, int(is_fused and case.tokens % 2)), (0, 0), (0, 0)]  # cuDNN trains on even counts
            return jax.nn.dot_product_attention(
                *(jnp.pad(x, padding) for x in (q, k, v)),
                bias=bias,
                is_causal=case.causal,
                key_value_seq_lengths=jnp.full(case.batch, case.tokens, jnp.int32) if padding[1][1] else None,
                implementation="cudnn" if is_fused else "xla",
            )[:, : case.tokens]

        output, pull_back = jax.vjp(attend, params, *arrays[:3])
        return output, pull_back(arrays[3])

    return _compiled(case, value_and_gradients, params, arrays, positions, bias)


def _compiled(case: Case, function: Callable[..., Any], *arguments: Any) -> Contestant:
    compiled = jax.jit(function).lower(*arguments).compile()
    return Contestant(lambda: compiled(*arguments), working_bytes(compiled, case.tokens, case.head_dim))


def working_bytes(compiled: Any, keys: int, head_dim: int) -> int:
    """Add what XLA does not see: each thread of the native kernel holds a head's keys, values and their gradients."""
    text = compiled.as_text()
    arrays = 4 if "rpe_jax_attention_backward" in text else 2 * ("rpe_jax_attention_forward" in text)
    return compiled.memory_analysis().temp_size_in_bytes + spare_cores() * arrays * keys * head_dim * 4
