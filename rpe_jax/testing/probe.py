"""An encoding with random parameters and inputs: one call of every hook, and the distance between two such calls."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpe_jax.encodings import Dims, Encoding, Params
from rpe_jax.functional import Positions

# Logits below this count as masked, whether the encoding wrote -inf or a large number.
MASKED = -1e8


class Inputs(NamedTuple):
    """The hooks' arguments. Token 0 is a class token.

    Queries and keys are equally many, so that one shape serves `rotate`. `bias` gets only the leading queries.
    """

    tokens: Any
    q: Any
    k: Any
    query_positions: Any
    key_positions: Any

    def moved(self, by: Any) -> "Inputs":
        by = np.float32(by)
        return self._replace(query_positions=self.query_positions + by, key_positions=self.key_positions + by)


class Outputs(NamedTuple):
    """The hooks' results. The tokens are at the keys' positions."""

    tokens: Any
    q: Any
    k: Any
    bias: Any

    def logits(self, xp: Any = np) -> Any:
        """[batch, heads, queries, keys]."""
        keys = xp.repeat(self.k, self.q.shape[-2] // self.k.shape[-2], axis=-2)
        queries = self.q[..., : self.bias.shape[-2], :, :]
        return xp.einsum("...qhd,...khd->...hqk", queries, keys) / self.q.shape[-1] ** 0.5 + self.bias

    def effect(self) -> tuple[np.ndarray, np.ndarray]:
        """All that reaches a model: the tokens, and the logits up to the constant in a row that softmax removes."""
        logits = self.logits()
        kept = ~(logits <= MASKED)
        mean = np.where(kept, logits, 0).sum(-1, keepdims=True) / np.maximum(kept.sum(-1, keepdims=True), 1)
        return self.tokens, np.where(kept, logits - mean, MASKED)


def observe(encoding: Encoding, grid: tuple[int, ...] | None, queries: int, params: Params, inputs: Inputs) -> Outputs:
    """Call the hooks as a model does."""
    embedding, attention = params["embedding"], params["attention"]
    here, there = (Positions(values, grid, 1) for values in (inputs.query_positions, inputs.key_positions))
    q = encoding.rotate(attention, inputs.q, here)
    first = Positions(inputs.query_positions[..., :queries, :], grid, 1)
    bias = encoding.bias(attention, q[..., :queries, :, :], first, there)
    # [*batch, heads, queries, keys], made from q so that it is sharded as q is.
    zeros = jnp.zeros_like(q[..., 0], jnp.float32).mT[..., None, :].repeat(queries, axis=-2)
    return Outputs(
        encoding.embed(embedding, inputs.tokens, there),
        q,
        encoding.rotate(attention, inputs.k, there),
        zeros if bias is None else zeros + jnp.expand_dims(bias, range(zeros.ndim - bias.ndim)),
    )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with float64 NumPy results."""
    return functools.partial(on_host, quick_jit(function))


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for arrays that are too small to repay optimisation."""
    return jax.jit(function, compiler_options=_compiler_options())


@functools.cache
def _compiler_options() -> dict[str, Any]:
    """Those of the wanted options that this version of XLA knows."""
    wanted = {
        "xla_allow_excess_precision": False,  # or XLA may skip a rounding that the encoding asks for
        "xla_backend_optimization_level": 0,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    trial, known = jax.jit(lambda x: x).lower(0.0), {}
    for option, value in wanted.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            trial.compile({option: value})
            known[option] = value
    return known


def on_host(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.tree.map(lambda array: np.asarray(array, np.float64), function(*arguments))


def distance(actual: Any, expected: Any) -> float:
    """The largest |actual - expected| / (1 + |expected|) in two pytrees. The inputs have unit variance."""
    gaps = [0.0]
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.maximum(a, MASKED), np.maximum(b, MASKED)
        gaps.append(np.max(np.abs(a - b) / (1 + np.abs(b)), initial=0))
    return float(np.max(gaps))


def has_values(outputs: Outputs) -> bool:
    """Whether every result is finite, a bias's masked entries aside."""
    return all(np.isfinite(array).all() for array in outputs._replace(bias=np.maximum(outputs.bias, MASKED)))


def initial_params(encoding: Encoding, dims: Dims, key: Any) -> Params:
    first, second = jax.random.split(key)
    return {"embedding": encoding.init_embedding(first, dims), "attention": encoding.init_attention(second, dims)}


def leaf_names(params: Params) -> list[str]:
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(params)]


class Probe:
    """The state that the checks share. Most of them call one compiled function with different values."""

    def __init__(self, encoding: Encoding, dims: Dims, seed: int) -> None:
        assert dims.grid is not None
        self.encoding, self.dims, self.seed = encoding, dims, seed
        self.extent = np.array(dims.grid[::-1])
        # No two axes are equally long, so that a transposition cannot pass.
        taken = {dims.num_heads, dims.kv_heads, dims.head_dim, dims.head_dim // 2, dims.coords, dims.width}
        sizes = []
        for size in (3, 7, 13):
            sizes.append(next(n for n in range(size, size + 10) if n not in taken and n not in sizes))
        self.batch, self.queries, self.keys = sorted(sizes)
        self.observe = functools.partial(observe, encoding, dims.grid, self.queries)
        self.eager: Callable[..., Outputs] = functools.partial(on_host, self.observe)
        self.jitted: Callable[..., Outputs] = compiled(self.observe)

    def rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])

    @functools.cached_property
    def initial(self) -> Params:
        make = functools.partial(initial_params, self.encoding, self.dims)
        key = jax.random.wrap_key_data(jax.device_put(np.array([0, self.seed], np.uint32)), impl="threefry2x32")
        try:
            return jax.device_get(quick_jit(make)(key))
        except Exception:  # jit is only quicker; an initialiser may need concrete values
            return jax.device_get(make(key))

    @functools.cached_property
    def params(self) -> Params:
        """Parameters far from their start, since P = I and zero tables hide most faults."""
        return jax.tree.map(functools.partial(disturbed, self.rng(0)), self.initial)

    def run(self, inputs: Inputs, params: Params | None = None) -> Outputs:
        return self._forward(self.params if params is None else params, inputs)

    @functools.cached_property
    def _forward(self) -> Callable[..., Outputs]:
        try:
            self.jitted(self.params, self.draw())
        except Exception:  # the jit check reports it, and the laws can still be measured
            return self.eager
        return self.jitted

    def draw(self, unit: float = 1.0, variant: int = 0) -> Inputs:
        """Random inputs, whose positions stay on the grid when they move up by one unit.

        They include the origin, and queries at the places of keys, where a square root has no gradient.
        """
        rng, dims = self.rng(100 + variant), self.dims
        shapes = (dims.width,), (dims.num_heads, dims.head_dim), (dims.kv_heads, dims.head_dim)
        arrays = [rng.normal(size=(self.batch, self.keys, *shape)).astype(np.float32) for shape in shapes]
        # Multiples of 1/256 stay exact when they are shifted.
        steps = 1 if self.encoding.integer_positions else 256
        positions = rng.integers(np.maximum(self.extent - 1, 1) * steps, size=(2, self.keys, dims.coords)) / steps
        positions[1, 1] = 0
        positions[0, 1:3] = positions[1, 1:3]
        positions[:, 0] = np.round(positions[1, 1:].mean(axis=0) * 256) / 256
        return Inputs(*arrays, *(positions * unit).astype(np.float32))

    @functools.cached_property
    def unit(self) -> float:
        """A length over which the encoding rotates by a few radians at most.

        With short wavelengths, float32's rounding of a large angle would otherwise look like a fault.
        """
        if self.encoding.integer_positions:
            return 1.0
        for unit in 4.0 ** -np.arange(16):
            inputs = self.draw(unit)
            before, after = self.run(inputs), self.run(inputs.moved(unit / 16))
            gaps = (np.abs(a - b) / (1 + np.abs(b)) for a, b in zip(after[:3], before[:3], strict=True))
            if not any(np.quantile(gap, 0.99) > 0.4 for gap in gaps):
                return float(unit)
        return 1.0

    @functools.cached_property
    def inputs(self) -> Inputs:
        return self.draw(self.unit)

    @functools.cached_property
    def outputs(self) -> Outputs:
        return self.run(self.inputs)

    @functools.cached_property
    def rounds_to_half(self) -> bool:
        """Whether the hooks make a 16-bit float when they are given only float32."""
        try:
            return bool(re.search(r":b?f16\[", str(jax.make_jaxpr(self.observe)(self.params, self.inputs))))
        except Exception:  # the jit check reports it
            return False


def disturbed(rng: np.random.Generator, leaf: Any) -> np.ndarray:
    """Add noise. An array of one sign, such as a scale, moves away from zero and so stays in its domain."""
    leaf = np.asarray(leaf)
    noise = 0.3 * rng.normal(size=leaf.shape)
    if (leaf > 0).all() or (leaf < 0).all():
        noise = (0.1 + np.abs(noise)) * np.where(leaf > 0, 1, -1) * np.maximum(1, np.abs(leaf) / 4)
    return np.asarray(leaf + noise).astype(leaf.dtype)


def with_grid(dims: Dims) -> Dims:
    """Tables need a grid, and the other encodings do not mind one."""
    if dims.grid is not None:
        return dims
    return dataclasses.replace(dims, grid=(24,) if dims.coords == 1 else (*[3] * (dims.coords - 2), 5, 6))


def fitting_dims(encoding: Encoding, **sizes: Any) -> Dims:
    """`Dims(**sizes)`, by default 4 heads of width 16, with two coordinates, or one or three if it refuses two."""
    sizes = {"num_heads": 4, "head_dim": 16} | sizes
    if "coords" in sizes or "grid" in sizes:
        return with_grid(Dims(**sizes))
    candidates = [with_grid(Dims(**sizes, coords=coords)) for coords in (2, 1, 3)]
    return next((dims for dims in candidates if not _refuses(encoding, dims)), candidates[0])


def _refuses(encoding: Encoding, dims: Dims) -> bool:
    try:
        probe = Probe(encoding, dims, 0)
        jax.eval_shape(lambda x: probe.observe(initial_params(encoding, dims, jax.random.key(0)), x), probe.draw())
    except Exception as error:  # anything but a refusal is a fault, which the checks report
        return isinstance(error, ValueError)
    return False
