# pyright: reportMissingImports=false
"""mambapy's Vision Mamba layer, with its parallel scan."""

from collections.abc import Callable

import jax

from rpe_jax._cores import usable_cores
from rpe_jax._errors import UsageError


def mambapy_gradient(width: int, tokens: int) -> Callable[[], None]:
    """One layer's forward and backward pass on the CPU, for a batch of 1."""
    import torch
    from mambapy.vim import MambaConfig, VMambaBlock

    if jax.default_backend() != "cpu":
        raise UsageError("mambapy is timed on the CPU only. Set JAX_PLATFORMS=cpu, or leave out --peers.")
    torch.set_num_threads(usable_cores())
    layer, x = VMambaBlock(MambaConfig(d_model=width, n_layers=1)), torch.randn(1, tokens, width, requires_grad=True)

    def gradient() -> None:
        torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])

    return gradient
