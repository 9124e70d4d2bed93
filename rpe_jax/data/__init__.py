"""Data sets as NumPy arrays, and augmentation that runs inside a compiled step."""

from rpe_jax.data.augmentation import augment_images
from rpe_jax.data.dataset import Dataset
from rpe_jax.data.loading import load_dataset
from rpe_jax.data.options import DataOptions
from rpe_jax.data.sources import DATASETS
from rpe_jax.data.split import Split

__all__ = ["DATASETS", "DataOptions", "Dataset", "Split", "augment_images", "load_dataset"]
