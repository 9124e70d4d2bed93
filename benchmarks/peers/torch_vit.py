# pyright: reportMissingImports=false
"""The same model in PyTorch, with fused AdamW. The ViT has plain RoPE, one q/k/v product and fused attention."""

import time

import torch
from rotary_embedding_torch import RotaryEmbedding
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.torch_running import model_and_steps, wait
from benchmarks.workload import Entry
from rpe_jax.data import Split
from rpe_jax.training.options.plan import Plan


class Block(nn.Module):
    """A pre-norm block. If `cut`, it computes the first token alone, as rpe_jax's last block does."""

    def __init__(self, width: int, heads: int, hidden: int, rotary: RotaryEmbedding, cut: bool) -> None:
        super().__init__()
        self.heads, self.rotary, self.cut = heads, rotary, cut
        self.token_norm, self.channel_norm = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.token_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.cut:
            x, q = x[:, :1], q[:, :, :1]
        q, k = self.rotary.rotate_queries_or_keys(q), self.rotary.rotate_queries_or_keys(k)
        x = x + self.output(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.channel_norm(x))


class TorchViT(nn.Module):
    """The plan's model, on raw images `[batch, height, width, channels]`."""

    mean: Tensor
    std: Tensor

    def __init__(self, plan: Plan, cut: bool = False) -> None:
        super().__init__()
        config, dims = plan.model, plan.model.dims
        assert isinstance(config.patch_size, int)
        width, hidden, self.patch = config.embed_dim, round(config.mlp_ratio * config.embed_dim), config.patch_size
        rotary = RotaryEmbedding(dims.head_dim)
        self.register_buffer("mean", torch.tensor(plan.preprocessing.mean))
        self.register_buffer("std", torch.tensor(plan.preprocessing.std))
        self.stem = nn.Linear(self.patch**2 * config.in_channels, width)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if config.pool == "class" else None
        self.blocks = nn.Sequential(
            *(Block(width, dims.num_heads, hidden, rotary, cut and i == config.depth - 1) for i in range(config.depth))
        )
        self.head = nn.Sequential(nn.LayerNorm(width, eps=1e-6), nn.Linear(width, config.num_classes))

    def forward(self, images: Tensor) -> Tensor:
        x = ((images - self.mean) / self.std).unflatten(2, (-1, self.patch)).unflatten(1, (-1, self.patch))
        x = self.stem(x.transpose(2, 3).flatten(3).flatten(1, 2))
        if self.class_token is None:
            return self.head(self.blocks(x).mean(dim=1))
        return self.head(self.blocks(torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1))[:, 0])


class TorchMamba(TorchViT):
    """The same stem and head around mambapy's Vision Mamba blocks, with their parallel scan."""

    def __init__(self, plan: Plan) -> None:
        from mambapy.vim import MambaConfig, VMamba

        super().__init__(plan)
        self.blocks = nn.Sequential(VMamba(MambaConfig(d_model=plan.model.embed_dim, n_layers=plan.model.depth)))


def torch_entry(plan: Plan, split: Split, device: str, *, compiled: bool, cut: bool = False) -> Entry:
    """One way of running the peer, warmed up. Its batch is already on the device."""
    mamba = plan.architecture == "mamba"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # as JAX does by default
    module = (TorchMamba(plan) if mamba else TorchViT(plan, cut)).to(device)
    trained = [p for p in module.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, plan.optimization.learning_rate, fused=True)
    rows = torch.arange(plan.batch_size) % len(split)
    images, labels = torch.tensor(split.inputs)[rows].to(device), torch.tensor(split.labels).long()[rows].to(device)
    half = torch.autocast(device, torch.bfloat16, enabled=plan.model.dtype == "bfloat16")
    with torch.no_grad():
        module(images[:1])  # fills RoPE's cache, which would otherwise cause a second compilation
    model, steps = model_and_steps(module, device, compiled=compiled)

    def train() -> None:
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=True)
            with half:
                loss = functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        wait(device)

    def infer() -> None:
        with torch.inference_mode(), half:
            for _ in range(steps):
                model(images)
        wait(device)

    start = time.perf_counter()
    train()
    infer()
    name = "mambapy" if mamba else "torch.compile" if compiled else "torch eager"
    facts = {
        "subject": "model",
        "implementation": name + (", last block cut" if cut else ""),
        "encoding": "none" if mamba else "rope",
        "architecture": plan.architecture,
        "parameters": sum(p.numel() for p in trained),
        "compile_seconds": time.perf_counter() - start if compiled else None,
    }
    return Entry(facts, train, infer, steps)
