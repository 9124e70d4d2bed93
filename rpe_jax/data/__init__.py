"""Data sets as NumPy arrays, and augmentation that runs inside a compiled step."""

from rpe_jax.data.arrays.images import require_depth_channel as require_depth_channel
from rpe_jax.data.builtin.sources import DATASETS
from rpe_jax.data.dataset import Dataset
from rpe_jax.data.dataset import as_stored_run_read as as_stored_run_read
from rpe_jax.data.dataset import require_dataset as require_dataset
from rpe_jax.data.dataset import require_learnable as require_learnable
from rpe_jax.data.images.files import Shape as Shape
from rpe_jax.data.images.files import Trait as Trait
from rpe_jax.data.images.files import Unreadable as Unreadable
from rpe_jax.data.images.files import as_grey as as_grey
from rpe_jax.data.images.files import decode as decode
from rpe_jax.data.images.files import quietly as quietly
from rpe_jax.data.images.files import upright as upright
from rpe_jax.data.images.legend import colour_of as colour_of
from rpe_jax.data.images.legend import has_colours as has_colours
from rpe_jax.data.images.matching import resize_nearest as resize_nearest
from rpe_jax.data.inputs import IMAGES as IMAGES
from rpe_jax.data.inputs import INPUT_KINDS as INPUT_KINDS
from rpe_jax.data.inputs import POINTS as POINTS
from rpe_jax.data.inputs import TEXT as TEXT
from rpe_jax.data.inputs import VOLUMES as VOLUMES
from rpe_jax.data.inputs.augmentation import Augmentation as Augmentation
from rpe_jax.data.inputs.augmentation import augment_images
from rpe_jax.data.inputs.kind import AugmentationKeys as AugmentationKeys
from rpe_jax.data.inputs.kind import Examples as Examples
from rpe_jax.data.inputs.kind import ExportRequest as ExportRequest
from rpe_jax.data.inputs.kind import InputKind as InputKind
from rpe_jax.data.inputs.kind import Preprocessing as Preprocessing
from rpe_jax.data.lazy import LazyRows as LazyRows
from rpe_jax.data.lazy import leading_tokens as leading_tokens
from rpe_jax.data.lazy import row_blocks as row_blocks
from rpe_jax.data.loading import load_again as load_again
from rpe_jax.data.loading import load_dataset
from rpe_jax.data.loading import load_for_training as load_for_training
from rpe_jax.data.loading import unlogged as unlogged
from rpe_jax.data.new_data import Unlabelled as Unlabelled
from rpe_jax.data.new_data import data_to_predict as data_to_predict
from rpe_jax.data.new_data import data_to_score as data_to_score
from rpe_jax.data.options import DATA_OPTIONS as DATA_OPTIONS
from rpe_jax.data.options import DataOptions
from rpe_jax.data.readers.files import decode_text as decode_text
from rpe_jax.data.readers.reader import TEST as TEST
from rpe_jax.data.schema import SCHEMAS as SCHEMAS
from rpe_jax.data.schema import ImageSchema as ImageSchema
from rpe_jax.data.schema import Schema as Schema
from rpe_jax.data.schema import TokenSchema as TokenSchema
from rpe_jax.data.split import Split
from rpe_jax.data.splitting import hold_out as hold_out
from rpe_jax.data.text.reader import plain_form as plain_form
from rpe_jax.data.text.splits import with_context as with_context
from rpe_jax.data.text.vocabulary import Vocabulary as Vocabulary
from rpe_jax.data.trained import DataRecord as DataRecord
from rpe_jax.data.trained import TrainedData as TrainedData
from rpe_jax.data.trained import complete_schema as complete_schema

__all__ = ["DATASETS", "DataOptions", "Dataset", "Split", "augment_images", "load_dataset"]
