# pyright: reportMissingImports=false
"""All peers of a plan."""

from jax.sharding import Mesh

from benchmarks.peers import require_installed
from benchmarks.workload import Entry
from rpe_jax._cores import usable_cores
from rpe_jax._errors import UsageError
from rpe_jax.data import Split
from rpe_jax.engine.devices import on_cpu
from rpe_jax.training.options.plan import Plan


def require_peers(plan: Plan, mesh: Mesh) -> None:
    """Refuse a comparison that cannot be made, or would not be fair."""
    require_installed("torch", "rotary_embedding_torch", "mambapy" if plan.architecture == "mamba" else "equinox")
    if plan.architecture not in ("vit", "mamba"):
        raise UsageError("Only vit and mamba have peers. Name one first among the architectures, or leave out --peers.")
    if plan.model.stem != "patch" or plan.preprocessing.resolution:
        raise UsageError("The PyTorch peer takes images as they are. Choose other data or another preset, or no peers.")
    if not on_cpu(mesh):
        import torch

        if mesh.size > 1 or not torch.cuda.is_available():
            raise UsageError("Beside an accelerator, the peers need one CUDA device and a CUDA build of PyTorch.")


def peer_entries(plan: Plan, split: Split, mesh: Mesh) -> list[Entry]:
    """The PyTorch ViT, eager and compiled, and the bare rotations; or mambapy's model."""
    import torch

    from benchmarks.peers.rotation import rotation_entries
    from benchmarks.peers.torch_vit import torch_entry

    torch.set_num_threads(usable_cores())
    device = "cpu" if on_cpu(mesh) else "cuda"
    if plan.architecture == "mamba":
        return [torch_entry(plan, split, device, compiled=False)]
    entries = [torch_entry(plan, split, device, compiled=compiled) for compiled in (False, True)]
    if plan.model.pool == "class":
        entries.append(torch_entry(plan, split, device, compiled=True, cut=True))
    return entries + rotation_entries(device)
