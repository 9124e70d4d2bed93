"""Each back end's value and gradients, against those of the plain one in float32."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention.suites import with_gradients
from rpe_jax import Dims, UsageError, encoding
from rpe_jax.functional.attention import Implementation

# Of the largest entry. bfloat16 alone is off by up to 0.01, and by 0.025 in the frequencies' gradient.
TOLERANCE = 0.05
_HEADS = 4
_KV_HEADS = 2
_KERNEL_CALLS = ("__cudnn$fmha", "tpu_custom_call", "rpe_jax_attention")


class Check(NamedTuple):
    """A call in half precision, on two examples. With `masked`, one has no real key and the other some."""

    name: str
    encoding: str = "cayley"
    queries: int = 197
    keys: int = 197
    head_dim: int = 64
    masked: bool = False
    causal: bool = False
    window: int | None = None
    dtype: str = "bfloat16"


CHECKS = (
    Check("causal alibi with a mask", "alibi", masked=True, causal=True),
    Check("an odd number of tokens"),
    Check("a key mask, heads of 128", masked=True, head_dim=128),
    Check("a causal window", queries=1001, keys=1001, causal=True, window=100),
    Check("causal, with fewer queries", queries=300, keys=512, causal=True),
    Check("cross-attention, heads of 20", queries=77, keys=1024, head_dim=20),
    Check("causal alibi on a long sequence", "alibi", queries=4096, keys=4096, causal=True),
    Check("a window on both sides", window=50),
    Check("float16", causal=True, dtype="float16"),
    Check("heads of 256", head_dim=256, causal=True),
)


def check_backend(check: Check, implementation: Implementation | None) -> dict[str, Any]:
    """Return a row whose outcome is "ok", "refused" or "FAILED"."""
    row = {"check": check.name, "implementation": implementation or "default", "calls_a_kernel": False}
    try:
        found, row["calls_a_kernel"] = _results(check, implementation, check.dtype)
    except UsageError as error:
        return row | {"outcome": "refused", "detail": str(error).partition(". Use")[0]}
    except RuntimeError as error:
        return row | {"outcome": "FAILED", "detail": str(error).partition("\n")[0]}
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found, _expected(check), strict=True)])
    return row | {"outcome": "ok" if error < TOLERANCE else "FAILED", "detail": f"relative error {error:.1e}"}


@functools.cache
def _expected(check: Check) -> list[np.ndarray]:
    with jax.default_matmul_precision("highest"):
        return _results(check, "plain", "float32")[0]


def _results(check: Check, implementation: Implementation | None, dtype: str) -> tuple[list[np.ndarray], bool]:
    """Return the output with the gradients of the parameters, q, k and v, and whether a fused kernel gave them."""
    enc = encoding(check.encoding)
    params = enc.init_attention(jax.random.key(0), Dims(_HEADS, check.head_dim, kv_heads=_KV_HEADS))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape).astype(x.dtype), params)  # or P would be I
    rows = (2, check.queries, _HEADS, check.head_dim)
    columns = (2, check.keys, _KV_HEADS, check.head_dim)
    arrays = [rng.normal(size=shape).astype(jnp.bfloat16).astype(dtype) for shape in (rows, columns, columns, rows)]
    mask = rng.random((2, check.keys)) < np.array([[0.7], [0]]) if check.masked else None

    def attend(params: Any, q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
        rules = {"key_positions": positions, "mask": mask, "causal": check.causal, "window": check.window}
        return enc.attend(params, q, k, v, positions[-check.queries :], implementation=implementation, **rules)

    arguments = params, arrays, np.arange(check.keys)
    compiled = jax.jit(with_gradients(attend)).lower(*arguments).compile()
    calls_a_kernel = any(name in (compiled.as_text() or "") for name in _KERNEL_CALLS)
    return [np.asarray(x, np.float32) for x in jax.tree.leaves(compiled(*arguments))], calls_a_kernel
