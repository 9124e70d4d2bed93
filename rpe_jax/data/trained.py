"""What a run remembers of its data, with which it reads that again."""

import dataclasses
import os

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields
from rpe_jax.data.dataset import Dataset
from rpe_jax.data.images.matching import with_scale
from rpe_jax.data.inputs import IMAGES, POINTS, TEXT, VOLUMES
from rpe_jax.data.inputs.kind import InputKind
from rpe_jax.data.loading import Location, is_built_in, load_again
from rpe_jax.data.schema import ImageSchema, Schema, TextSchema
from rpe_jax.data.text.vocabulary import Vocabulary, vocabulary_of
from rpe_jax.tasks import DEFAULT_TASK, Task, task_class


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataRecord:
    """What a run needs to know of its data. The fingerprint covers the content of all three splits."""

    name: str
    fingerprint: str
    class_names: tuple[str, ...]
    input_shape: tuple[int, ...]
    train_examples: int
    validation_fraction: float
    task: str = DEFAULT_TASK
    fold: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        normalise_fields(self)

    @classmethod
    def of(cls, dataset: Dataset, validation_fraction: float) -> "DataRecord":
        return cls(
            name=dataset.name,
            fingerprint=dataset.fingerprint,
            class_names=dataset.class_names,
            input_shape=dataset.train.inputs.shape[1:],
            train_examples=len(dataset.train),
            validation_fraction=validation_fraction,
            task=dataset.task,
            fold=dataset.reading.options.fold,
        )

    @property
    def kind(self) -> InputKind:
        return {4: VOLUMES, 3: IMAGES, 2: POINTS, 1: TEXT}[len(self.input_shape)]


@dataclasses.dataclass(frozen=True)
class TrainedData:
    """A stored run's data.

    Attributes:
        seen: the hashes of the examples that it was trained or validated on, if it has stored them.
    """

    record: DataRecord
    schema: Schema
    seen: np.ndarray | None = None

    @property
    def task(self) -> Task:
        return task_class(self.record.task)(names=self.record.class_names)

    def load(self, data_dir: Location | None) -> Dataset:
        """Return the data from where it was, split as in training."""
        source = self.schema.source
        if source is None:
            raise UsageError("This run was trained on arrays from Python. Give --data, or dataset= there.")
        if not is_built_in(source) and not os.path.lexists(source):
            raise UsageError(f"This run was trained on {source}, which is not there now. Give its path with --data.")
        dataset = self.load_from(source, self.schema.options.labels, data_dir)
        if dataset is None:
            raise UsageError(
                f"The {source} found here is not the data that this run was trained on: their contents "
                f"differ. Point {'--data-dir' if is_built_in(source) else '--data'} at what training used."
            )
        return dataset

    def load_from(self, source: Location, labels: tuple[str, ...] | None, data_dir: Location | None) -> Dataset | None:
        """Return the data, split as in training, or None if the source holds something else."""
        dataset = load_again(self.schema.resolved(labels=labels), source, data_dir, self.record.validation_fraction)
        if dataset.fingerprint == self.record.fingerprint and dataset.class_names == self.record.class_names:
            return dataset
        return None

    def vocabulary(self) -> Vocabulary:
        """Return a language model's way from text to ids and back."""
        if not isinstance(self.schema, TextSchema):
            raise UsageError(f"This run's task is {self.record.task}, so it writes no text. Label data with predict.")
        return vocabulary_of(self.schema)


def complete_schema(dataset: Dataset, *, depth_channel: bool, needs_depth: bool = True) -> Schema:
    """Return the schema with what is known of the scale of the training images."""
    schema = dataset.reading
    if isinstance(schema, ImageSchema):
        schema = dataclasses.replace(schema, depth_channel=depth_channel, needs_depth=needs_depth)
        return with_scale(schema, dataset.train.inputs)
    return schema
