"""The branches that only a GPU takes, lowered for it and run on the CPU."""

import re

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from rpe_jax.nn import create_experimental_vit

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"stem": "residual"},
        {"stem": "pooling"},
        {"channel_mixer": "kan(basis=sine)"},
        {"token_mixer": "mamba"},
        {"channel_mixer": "gr-kan"},
    ],
    ids=str,
)
def test_each_gpu_branch_lowers_for_cuda_and_gives_the_cpu_branchs_gradients(options, monkeypatch):
    model = create_experimental_vit(img_size=8, patch_size=4, embed_dim=8, depth=1, encoding="learned", **options)
    graph, params = nnx.split(model)

    def trace():
        jax.clear_caches()
        return jax.jit(jax.value_and_grad(lambda params: (nnx.merge(graph, params)(IMAGES) ** 2).mean())).trace(params)

    def default_branch(*arguments, default, **others):
        return default(*arguments)

    traced = trace()
    with monkeypatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", default_branch)
        on_gpu = trace()
    jax.clear_caches()
    on_cpu, for_cuda = (traced.lower(lowering_platforms=(platform,)) for platform in ("cpu", "cuda"))
    assert "optimization_barrier" in on_cpu.as_text()
    assert not re.search("optimization_barrier|lapack|callback", for_cuda.as_text())
    chex.assert_trees_all_close(on_gpu.lower().compile()(params), on_cpu.compile()(params), atol=1e-5)
