"""Whole epochs for a loop of your own, and the timing of compiled steps: warmed up, and waited for."""

import dataclasses
import inspect
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
from flax import nnx

from rpe_jax._errors import UsageError, require_at_least, require_choice, require_seed
from rpe_jax.data import Augmentation, Dataset, InputKind, Preprocessing, Split, require_dataset
from rpe_jax.engine.batches import PADDING, epoch_rows, steps_per_epoch
from rpe_jax.engine.devices import make_mesh
from rpe_jax.engine.evaluator import Evaluator
from rpe_jax.engine.steps import Recipe
from rpe_jax.engine.trainer import Trainer
from rpe_jax.tasks import METRICS, LossOptions, Task

SplitName = Literal["train", "validation", "test"]


@dataclasses.dataclass(frozen=True)
class Scores:
    """The mean loss and the accuracy (0 to 1) over this many examples. Without classes, the accuracy is NaN.

    After `eval_model`, the attribute `metrics` has every metric of the task by its name.
    """

    loss: float
    accuracy: float
    examples: int
    metrics: dataclasses.InitVar[dict[str, float | None] | None] = None

    def __post_init__(self, metrics: dict[str, float | None] | None) -> None:
        object.__setattr__(self, "metrics", metrics or {})


def train_one_epoch(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    dataset: Dataset,
    *,
    batch_size: int = 128,
    epoch: int | None = None,
    seed: int = 0,
    label_smoothing: float = 0.0,
    crop_padding: int = 0,
    flip: bool = False,
    devices: int | None = None,
) -> Scores:
    """Update the model and the optimiser in place by one pass over the training split, with the step that runs use.

    Inputs are normalised by the data set's mean and deviation. `seed` and `epoch` fix the order of the examples;
    by default the epoch follows from the optimiser's step count. The scores are means over the epoch's steps.
    For a regression, the model learns to predict targets that are standardised by the training split.
    """
    augmentation = Augmentation(crop_padding=crop_padding, flip=flip)
    trainer = _trainer(model, optimizer, dataset, batch_size, devices, seed, label_smoothing, augmentation)
    task = trainer.program.recipe.task
    first = int(optimizer.step[...])
    if epoch is None:
        epoch = first // steps_per_epoch(len(dataset.train), batch_size)
    rows = epoch_rows(len(dataset.train), batch_size, seed, epoch)
    trainer.begin_epoch(epoch)
    steps = list(trainer.run(rows, first))
    trainer.update(model)
    nnx.update(optimizer.opt_state, nnx.state(jax.device_put(trainer.optimizer_state())))
    optimizer.step[...] += len(rows)
    loss = statistics.fmean(step.loss for step in steps)
    running: dict[str, Any] = {task.running_metric.name: statistics.fmean(step.running for step in steps)}
    return Scores(loss, running.get("accuracy", math.nan), int((rows != PADDING).sum()), running)


def eval_model(
    model: nnx.Module, dataset: Dataset, split: SplitName = "test", *, batch_size: int = 128, devices: int | None = None
) -> Scores:
    """Score every example of a split once, without dropout. Inputs are normalised as in training."""
    evaluator = _evaluator(model, dataset, batch_size, devices)
    require_choice("split", split, get_args(SplitName))
    examples = getattr(dataset, split)
    if len(examples) == 0:
        raise UsageError(f"The {split} split of {dataset.name} is empty. Load it with a validation_fraction above 0.")
    task = fitted_task(dataset, LossOptions())
    outcomes = evaluator.outcomes(examples, task)
    metrics = task.score(outcomes)
    accuracy = metrics.get("accuracy")
    return Scores(METRICS["loss"].compute(outcomes), math.nan if accuracy is None else accuracy, len(examples), metrics)


def measure_epoch_time(
    model: nnx.Module, optimizer: nnx.Optimizer, dataset: Dataset, *, batch_size: int = 128, devices: int | None = None
) -> float:
    """The seconds that one real epoch takes. The model and the optimiser are left as they were."""
    trainer = _trainer(model, optimizer, dataset, batch_size, devices, 0, 0.0, Augmentation())
    rows = epoch_rows(len(dataset.train), batch_size, seed=0, epoch=0)
    for _ in trainer.run(rows[: trainer.prefetch.steps + 1], 0):  # compiles and warms up both lengths of dispatch
        pass
    start = time.perf_counter()
    for _ in trainer.run(rows, 0):
        pass
    return time.perf_counter() - start


def measure_inference_time(
    model: nnx.Module, dataset: Dataset, *, batch_size: int = 128, repeats: int = 10, devices: int | None = None
) -> float:
    """The median milliseconds for a batch's logits, with P already folded into the weights."""
    return inference_milliseconds(_evaluator(model, dataset, batch_size, devices), dataset.train, repeats)


def fitted_task(dataset: Dataset, options: LossOptions) -> Task:
    """Return a data set's task with these options, and with the statistics of its training split."""
    task = dataset.make_task()
    for name, value in options._asdict().items():
        if value and name not in task.loss_options:
            raise UsageError(f"{name} does not apply to {dataset.task}. Leave it out.")
    return task.fitted(dataset.train.labels, options)


def _trainer(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    dataset: Dataset,
    batch_size: int,
    devices: int | None,
    seed: int,
    label_smoothing: float,
    augmentation: Augmentation,
) -> Trainer:
    """A trainer that starts from copies of a caller's model and optimiser."""
    if not isinstance(optimizer, nnx.Optimizer):
        raise UsageError("optimizer must be an nnx.Optimizer, such as nnx.Optimizer(model, tx, wrt=nnx.Param).")
    require_dataset(dataset)
    require_at_least(1, batch_size=batch_size)
    _require_trainable(model)
    require_seed(seed)
    task = fitted_task(dataset, LossOptions(label_smoothing))
    require_augmentation(augmentation, dataset.train.kind, task)
    recipe = Recipe(
        task=task,
        optimizer=optimizer.tx,
        batch_size=batch_size,
        preprocessing=Preprocessing(mean=dataset.mean, std=dataset.std),
        augmentation=augmentation,
        trained=optimizer.wrt,
    )
    state = nnx.as_pure(optimizer.opt_state)
    return Trainer(model, recipe, dataset.train, seed=seed, mesh=make_mesh(devices), optimizer_state=state)


def require_augmentation(augmentation: Augmentation, kind: InputKind, task: Task) -> None:
    """Refuse to move pixels that the data does not have, or whose targets would stay behind."""
    kind.check_augmentation(augmentation, per_token=task.per_token)
    if augmentation.mixes and not task.mixable:
        raise UsageError("mixup and cutmix apply to the tasks classification and multi-label. Leave them out.")


def _evaluator(model: nnx.Module, dataset: Dataset, batch_size: int, devices: int | None) -> Evaluator:
    """Return an evaluator of a caller's model."""
    require_dataset(dataset)
    require_at_least(1, batch_size=batch_size)
    preprocessing = Preprocessing(mean=dataset.mean, std=dataset.std)
    kind = dataset.train.kind
    return Evaluator(model, kind, batch_size=batch_size, preprocessing=preprocessing, mesh=make_mesh(devices))


def _require_trainable(model: nnx.Module) -> None:
    """The compiled step updates parameters only, so any other state would silently stand still."""
    name = type(model).__name__
    try:
        inspect.signature(model.__call__).bind("inputs", "positions", mask=None, key=None)  # pyright: ignore
    except (AttributeError, TypeError):
        raise UsageError(
            f"Training calls model(inputs, positions, mask=, key=), which {name} does not accept. Give its __call__ "
            "those arguments: positions and mask are None for images, and key has a dropout key for each example."
        ) from None
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.BatchStat) or (isinstance(node, nnx.Dropout) and node.rate and node.rngs is not None):
            raise UsageError(
                f"{name} holds a {type(node).__name__}, whose state this training step would not advance. Use a norm "
                "without running statistics, and draw dropout masks from the call's key."
            )


def inference_milliseconds(evaluator: Evaluator, split: Split, repeats: int, task: Task | None = None) -> float:
    """Return the median time of an evaluator's step."""
    return statistics.median(time_interleaved([evaluator.inference_call(split, task)], rounds=repeats)[0])


def time_interleaved(
    calls: Sequence[Callable[[], object]], *, rounds: int, repeats: int = 1, pause: float = 0.0
) -> list[list[float]]:
    """For each call, its milliseconds in each round: the mean of `repeats` in a row, with their results waited for.

    Each round starts one call further on, and every other round runs backwards, so that neither a drifting machine
    nor a neighbour's use of the cache favours any call. One round before those is discarded as warm-up. `pause`
    is the seconds to wait before each measurement, so that another library's spinning threads have gone to sleep.
    """
    require_at_least(1, rounds=rounds, repeats=repeats)
    times: list[list[float]] = [[] for _ in calls]
    for number in range(rounds + 1):
        order = [(number // 2 + offset) % len(calls) for offset in range(len(calls))]
        for index in reversed(order) if number % 2 else order:
            time.sleep(pause)
            start = time.perf_counter()
            jax.block_until_ready([calls[index]() for _ in range(repeats)])
            times[index].append((time.perf_counter() - start) * 1000 / repeats)
    return [samples[1:] for samples in times]
