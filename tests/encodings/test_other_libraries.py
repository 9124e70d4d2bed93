"""RoPE against two other implementations. Each test is skipped without its package."""

import jax
import numpy as np
import pytest

import rpe_jax
from tests.functional.oracles import close, normal

(X,) = normal(0, (7, 3, 16))


def ours(spec, positions):
    enc, dims = rpe_jax.encoding(spec), rpe_jax.Dims(3, 16, coords=positions.shape[-1])
    return jax.jit(lambda x: enc.rotate(enc.init_attention(jax.random.key(0), dims), x, positions))(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("rotary_dim", [16, 8])
def test_rotary_embedding_torch(rotary_dim):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("rotary_embedding_torch").RotaryEmbedding(rotary_dim)
    expected = theirs.rotate_queries_or_keys(torch.tensor(X).transpose(0, 1), offset=5).transpose(0, 1).numpy()
    close(ours(f"rope(rotary_dim={rotary_dim})", np.arange(5, 12)[:, None]), expected)


def test_equinox():
    theirs = pytest.importorskip("equinox").nn.RotaryPositionalEmbedding(16)
    close(ours("rope(layout=half)", np.arange(7)[:, None]), jax.jit(jax.vmap(theirs, in_axes=1, out_axes=1))(X))
