"""Compiles a program for its mesh, readies a model to be part of one, and keeps the persistent compilation cache."""

import contextlib
import functools
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from rpe_jax._cache import cache_folder
from rpe_jax.data import Examples, InputKind, Preprocessing, Split
from rpe_jax.engine.batches import LengthBucket, choose_buckets
from rpe_jax.engine.devices import on_cpu, require_memory
from rpe_jax.nn import VisionTransformer

MOST_BYTES = 1 << 30
MOST_ENTRIES = 1000  # JAX looks at every entry each time that it adds one


def compile_step(program: Any, *arguments: Any) -> jax.stages.Compiled:
    """Return a train or forward program, compiled for arguments of these shapes. Recent ones are remembered.

    A program is hashable, and holds no seed and no weights, so runs that differ in those share an executable.
    """
    return _compile(program, *shapes_of(arguments))


def shapes_of(arguments: Any) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    """Return all that a compiled program depends on in its arguments, as a hashable value."""
    leaves, tree = jax.tree.flatten(arguments)
    return tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)


@functools.lru_cache(maxsize=128)
def _compile(program: Any, tree: Any, shapes: tuple[Any, ...]) -> jax.stages.Compiled:
    compiled = program.jitted().lower(*tree.unflatten(shapes)).compile(compiler_options(program.mesh))
    analysis: Any = compiled.memory_analysis()
    if analysis is not None:
        fix = "a smaller batch_size, model or resolution, or a larger patch_size"
        require_memory(program.mesh, analysis.temp_size_in_bytes, "one step's intermediate arrays", fix)
    return compiled


def compiler_options(mesh: Mesh) -> dict[str, Any] | None:
    """XLA stops at 256-bit vectors unless told otherwise. A CPU without wider ones ignores the preference."""
    return {"xla_cpu_prefer_vector_width": 512} if on_cpu(mesh) else None


def folded(model: Any) -> Any:
    """Return the model with P folded into its weights, if it knows how."""
    return model.folded() if hasattr(model, "folded") else model


def folded_once(model: nnx.Module) -> Any:
    """Return `folded(model)`, computed by one compiled program."""
    return nnx.merge(*_fold_compiled(*nnx.split(model)))


@jax.jit
def _fold_compiled(graphdef: nnx.GraphDef, state: nnx.State) -> tuple[nnx.GraphDef, nnx.State]:
    return nnx.split(folded(nnx.merge(graphdef, state)))


def count_tokens(model: Any, kind: InputKind, examples: Examples, preprocessing: Preprocessing) -> int:
    """Return the tokens in one of these examples, under any model."""
    patch_size = getattr(getattr(model, "stem", None), "patch_size", None)
    if not isinstance(patch_size, int | tuple):
        patch_size = None
    return kind.count_tokens(examples.inputs.shape[1:], preprocessing, patch_size)


def buckets_for(model: Any, split: Split, examples: int, mesh: Mesh) -> tuple[LengthBucket, ...] | None:
    """Return the length buckets for a split's uneven examples, if any. A caller's model may need its one length."""
    if split.mask is None or not isinstance(model, VisionTransformer):
        return None
    return choose_buckets(split.lengths, split.inputs.shape[1], examples, mesh)


def use_compile_cache() -> None:
    """Keep compiled programs in the cache folder, dropping the least recently used above 1 GiB or 1,000.

    A cache that you have configured yourself, through JAX's own settings, is left as it is. A run on several hosts
    gets none: only process 0 would fill it, and then skip the tuning for which the others' GPUs wait.
    """
    if getattr(jax.config, "jax_compilation_cache_dir", None) or jax.distributed.is_initialized():
        return
    folder = cache_folder("compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):  # noqa: PTH112 - pathlib's may raise
        logging.getLogger("rpe_jax").info("Compiled programs are not cached: %s is not writable.", folder)
        return
    with contextlib.suppress(OSError):  # another process is tidying too
        _tidy(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
    # Building a model runs many small programs, and together they take seconds to compile.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A damaged entry or a full disk costs a compilation, and nothing else.
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")


def _tidy(folder: Path) -> None:
    """Drop the oldest entries beyond the limit, and those whose writer died.

    JAX writes `KEY-cache` and then `KEY-atime`. If the second is missing, it never adds another entry.
    """
    names = {path.name for path in folder.iterdir()}
    keys = {name.removesuffix("-cache") for name in names if name.endswith("-cache")}
    whole = [key for key in keys if f"{key}-atime" in names]
    if len(whole) > MOST_ENTRIES:
        whole = sorted(whole, key=lambda key: (folder / f"{key}-atime").stat().st_mtime_ns)[-MOST_ENTRIES:]
    for key in keys.difference(whole):
        (folder / f"{key}-cache").unlink(missing_ok=True)
        (folder / f"{key}-atime").unlink(missing_ok=True)
