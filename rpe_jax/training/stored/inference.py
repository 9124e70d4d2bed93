"""Inference with a stored run: predicting, generating text, and exporting a file that needs only JAX."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rpe_jax._errors import UsageError, require_at_least, require_at_most, require_choice
from rpe_jax._fields import checked_value
from rpe_jax._files import as_stored, user_path, write_atomically
from rpe_jax.data import (
    ExportRequest,
    ImageSchema,
    LazyRows,
    Split,
    Unlabelled,
    Vocabulary,
    data_to_predict,
    plain_form,
    unlogged,
)
from rpe_jax.engine import Evaluator, folded_once, forward, make_mesh
from rpe_jax.nn import ContextScaling, Sampling, sample_ids
from rpe_jax.tasks import Segmentation
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.options.resolution import require_whole_positions
from rpe_jax.training.run.building import build_evaluator
from rpe_jax.training.stored.masks import MaskWriter, free_folder
from rpe_jax.training.stored.opening import WHY_NOT_FINITE, StoredRun, open_run

logger = logging.getLogger("rpe_jax")
_MOST_TOKENS = 10**8
_EXPORT_FORMAT = 1
_MOST_BYTES = 2 * 10**9  # of a FlatBuffer


def predict(
    run_folder: str | os.PathLike[str],
    inputs: Any = None,
    *,
    positions: Any = None,
    mask: Any = None,
    depth: Any = None,
    out: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    devices: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Label new examples with a run's own preprocessing and class names, as `rpe-jax predict --json` does.

    Args:
        run_folder: the folder that training wrote.
        inputs: a path, or a list of them: images, arrays, tables, `.ts` or `.xyz` files, or folders of them. Or a
            pandas DataFrame. Or arrays, which, with `positions`, `mask` and `depth`, are as for `Dataset.from_arrays`.
        out: for segmentation, a new or empty folder to write the masks in.
        encoding: as for `load_model`.
        devices: split each batch over this many devices.
        options: `labels`, `sheet`, `skip_unreadable`, `missing_values`, `decimal`, `date_order`, `time_format`,
            `text_encoding`, `spellings`, `xyz_properties` and `ignore_cell`, as in `DataOptions`.

    Returns:
        For each example, in order: its `file` if it has one, its `example` if it is in an array or a table, and what
        its task predicts. That is the `label`, its `probability` and all classes' `probabilities`; or a regression's
        `value`; or the `labels` that are likelier than not, and their `probabilities`. The tasks for tokens give a
        list in place of each value, in the order in which the tokens were given. Segmentation gives the classes'
        `shares`, and a `mask` at the input's size: an array of the classes' indices or, with `out`, its file's path.
    """
    arrays = {"positions": positions, "mask": mask, "depth": depth}
    return predict_with_runs([run_folder], inputs, **arrays, out=out, encoding=encoding, devices=devices, **options)


class _Output(NamedTuple):
    """The model's output for one example, and the size that it had if it is an image."""

    name: dict[str, Any]
    values: np.ndarray
    size: tuple[int, ...] | None


def predict_with_runs(
    run_folders: Sequence[str | os.PathLike[str]],
    inputs: Any,
    *,
    encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
    default_out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """As `predict`, with the mean of some runs' probabilities or values. Each run prepares the inputs in its way.

    `default_out` stands in for `out` if the runs predict masks, with a number after it if it is taken.
    """
    first = open_run(run_folders[0], encoding=encoding)
    task = first.plan.task
    if out is not None and not task.per_pixel:
        raise UsageError(
            f"--out is a folder for masks, but this run's task is {first.plan.dataset.task}. Leave it out."
        )
    writer = None
    if task.per_pixel and (folder := out or (default_out and free_folder(user_path(default_out)))):
        assert isinstance(first.data.schema, ImageSchema)
        writer = MaskWriter(folder, first.data.schema, task.names)
    outputs = _named_outputs(first, inputs, **options)
    if len(run_folders) > 1:
        sums = [output._replace(values=task.expectation(output.values)) for output in outputs]
        for folder in run_folders[1:]:
            run = open_run(folder, encoding=encoding)
            with unlogged():
                for index, own in enumerate(_named_outputs(run, inputs, **options)):
                    sums[index] = own._replace(values=sums[index].values + run.plan.task.expectation(own.values))
        outputs = (total._replace(values=task.from_expectation(total.values / len(run_folders))) for total in sums)
    if not isinstance(task, Segmentation):
        return [output.name | task.describe(output.values) for output in outputs]
    rows = (output.name | task.describe(output.values, output.size) for output in outputs)
    return list(rows if writer is None else map(writer.write, rows))


def _named_outputs(run: StoredRun, inputs: Any, *, devices: int | None = None, **options: Any) -> Iterator[_Output]:
    evaluator = build_evaluator(run.plan, run.model, make_mesh(devices))
    for examples in data_to_predict(run.data, inputs, **options):
        require_whole_positions(run.model.encoding, "the new examples", examples.split)
        sizes = examples.sizes or [None] * len(examples.names)
        for name, values, size in zip(examples.names, _outputs(evaluator, examples, run.plan), sizes, strict=True):
            if not np.isfinite(values).all():
                example = ", ".join(f"{key} {value}" for key, value in name.items())
                raise UsageError(f"The model's output for {example} is not finite. {WHY_NOT_FINITE}")
            yield _Output(name, values, size)


def _outputs(evaluator: Evaluator, examples: Unlabelled, plan: Plan) -> Iterator[np.ndarray]:
    """Yield each example's output. One for each token has the real tokens only, in the user's order."""
    split = _evenly_padded(examples.split, plan)
    batch_size = min(plan.batch_size, _power_of_two(len(split)))
    for index, output in enumerate(evaluator.with_inputs(plan.preprocessing, batch_size).outputs(split)):
        if plan.task.per_token and examples.token_places is not None:
            yield output[examples.token_places[index]]
        elif plan.task.per_token and split.mask is not None:
            yield output[split.mask[index, : len(output)]]
        else:
            yield output


def _evenly_padded(split: Split, plan: Plan) -> Split:
    """Pad tokens to a power of two, so that files of many lengths need few compilations."""
    count, tokens = split.inputs.shape[:2]
    as_in_training = split.mask is None and tokens == plan.dataset.input_shape[0]
    if split.positions is None or as_in_training or not plan.model.takes_padding:
        return split
    if isinstance(split.positions, LazyRows):  # so large that the evaluator takes it by length
        return split
    widths = (0, 0), (0, max(16, _power_of_two(tokens)) - tokens), (0, 0)
    mask = np.ones((count, tokens), bool) if split.mask is None else split.mask
    padded = {"inputs": np.pad(split.inputs, widths), "positions": np.pad(split.positions, widths)}
    return dataclasses.replace(split, **padded, mask=np.pad(mask, widths[:2]))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def generate(
    run_folder: str | os.PathLike[str],
    prompt: str | None = None,
    *,
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
    context: int | None = None,
    scaling: ContextScaling | None = None,
    encoding: str | None = None,
    on_text: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Continue a text with a stored language model. The result is what `rpe-jax generate --json` prints.

    Args:
        run_folder: the folder that training wrote.
        prompt: the text to continue. For a run on token ids without a tokenizer, numbers between spaces. By default a
            line end or, if the vocabulary has none, a space.
        tokens: how many to add.
        temperature: divides the logits. At 0, the likeliest token is taken.
        top_k: draw only among this many likeliest tokens.
        seed: fixes the draws.
        context: the most tokens that the model reads, by default as in training. When they are reached, it starts
            again on their newer half.
        scaling: as for `evaluate_run`.
        encoding: as for `load_model`.
        on_text: called with each new piece of the text, as soon as it is known.

    Returns:
        The continuation as `text`, its `ids`, and the options.
    """
    sampling = Sampling(temperature=temperature, top_k=top_k, seed=seed)
    require_at_least(1, tokens=checked_value("tokens", tokens, int))
    require_at_most(_MOST_TOKENS, tokens=tokens)
    run = open_run(run_folder, encoding=encoding)
    vocabulary = run.data.vocabulary()
    if prompt is None:
        prompt = _default_prompt(vocabulary)
    prompt_ids = vocabulary.encode_prompt(plain_form(checked_value("prompt", prompt, str)))
    if not prompt_ids:
        raise UsageError(f"The prompt has no {vocabulary.unit}. Give the model at least one to continue from.")
    if context is None:
        context = run.plan.model.context
    model = folded_once(run.model_for_context(context, scaling))
    if len(prompt_ids) > context:
        logger.warning("Only the last %s %s of the prompt fit the context.", f"{context:,}", vocabulary.unit)

    drawn, ids = itertools.tee(itertools.islice(sample_ids(model, prompt_ids, context, sampling), tokens))
    pieces = []
    for piece in vocabulary.decode_after(prompt_ids, drawn):
        pieces.append(piece)
        if on_text is not None:
            on_text(piece)
    options = dataclasses.asdict(sampling) | {"context": context, "scaling": scaling}
    return {"prompt": prompt, "text": "".join(pieces), "ids": list(ids), **options}


def _default_prompt(vocabulary: Vocabulary) -> str:
    for prompt in "\n", " ":
        with contextlib.suppress(UsageError):
            if vocabulary.encode_prompt(prompt):
                return prompt
    raise UsageError(
        "This run's vocabulary has no line end and no space to start from. Give a prompt: rpe-jax generate RUN PROMPT."
    )


def export_run(
    run_folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    platforms: Sequence[str] = ("cpu", "cuda"),
    resolution: str | int | tuple[int, ...] | None = None,
    tokens: int | None = None,
    scaling: ContextScaling | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Write a function from inputs to logits or values, for any batch size.

    The function standardises pixels and features. Resizing images and preparing tokens are left to its caller, as
    docs/shipping.md describes. P is folded into the weights, or stored where it cannot fold. The class names and the
    inputs' description go to `OUT.json`, and are returned.

    Args:
        run_folder: the folder that training wrote.
        out: the file to write.
        platforms: where it can run, of "cpu", "cuda", "rocm" and "tpu".
        resolution: the size of the images that the file takes. By default the run's own, before any crop.
        tokens: for token data or text, how many each example has or is padded to. By default as in training.
        scaling: for a text of more `tokens` than in training, as for `evaluate_run`.
        encoding: as for `load_model`.
    """
    path = user_path(out)
    platforms = tuple(dict.fromkeys([platforms] if isinstance(platforms, str) else platforms))
    for platform in platforms or [None]:
        require_choice("platform", platform, ("cpu", "cuda", "rocm", "tpu"))
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"{path} is a folder, or its folder does not exist. Name a file, such as model.jax.")
    run = open_run(run_folder, encoding=encoding)
    stored = [run.folder.path / name for name in ("config.json", "result.json", "metrics.jsonl")]
    sidecar = path.with_name(path.name + ".json")
    if {path.resolve(), sidecar.resolve()} & {each.resolve() for each in stored}:
        raise UsageError(f"{path} would replace one of the run's own files. Choose another name.")
    require_at_least(1, tokens=tokens)
    plan = run.plan
    model = folded_once(run.model_for_context(tokens if plan.model.causal else None, scaling))
    if sum(leaf.nbytes for leaf in jax.tree.leaves(model)) > _MOST_BYTES:
        raise UsageError("A jax.export file holds at most 2 GB, and this model's weights take more.")
    kind = plan.dataset.kind
    schema = run.data.schema
    request = ExportRequest(
        shape=plan.dataset.input_shape,
        coords=plan.model.coords,
        schema=schema,
        padded=plan.model.takes_padding,
        resolution=resolution,
        tokens=tokens,
    )
    arguments = kind.exported_arrays(request)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, *argument.shape), argument.dtype) for argument in arguments]

    def one(*arrays: jax.Array) -> jax.Array:
        # What depends on the weights alone, such as a P that cannot fold, is computed now and stored.
        with jax.ensure_compile_time_eval():
            examples = kind.from_exported([array[None] for array in arrays], request)
            outputs = plan.task.at_size(forward(model, kind, plan.preprocessing, examples), arrays[0].shape[:-1])
            return plan.task.in_user_units(outputs)[0]

    # The model is traced for one example, so none of its code meets a symbolic size.
    exported = jax.export.export(jax.jit(jax.vmap(jax.jit(one))), platforms=platforms)(*shapes)
    record = {
        "format_version": _EXPORT_FORMAT,
        "file": path.name,
        "class_names": plan.dataset.class_names,
        "inputs": [
            {"name": name, "shape": [None, *shape], "dtype": np.dtype(dtype).name} for name, shape, dtype in arguments
        ],
        "task": plan.dataset.task,
        "output": plan.task.output_name,
        "output_shape": [None, *exported.out_avals[0].shape[1:]],
        "platforms": platforms,
        "encoding": plan.encoding,
        "steps": run.step,
        "jax": jax.__version__,
        # The file's format changes between releases of JAX, and only later ones are sure to read it.
        "least_jax": jax.__version__,
        "reading": schema.export_steps(),
    }
    write_atomically(path, bytes(exported.serialize()))
    write_atomically(sidecar, json.dumps(record, indent=2) + "\n")
    return as_stored(record)
