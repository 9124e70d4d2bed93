"""Settings for the whole suite: strict broadcasting, seeded property tests, no shared caches."""

import os

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FULL_DATA = os.environ.pop("RPE_JAX_DATA_DIR", None)
if FULL_DATA:
    FULL_DATA = os.path.abspath(FULL_DATA)  # noqa: PTH100


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's cache folder out of every test and of the commands that tests start."""
    os.environ["RPE_JAX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def full_data_dir():
    """The folder of the full data sets. Only tests that ask for it see it."""
    if not FULL_DATA:
        pytest.skip("set RPE_JAX_DATA_DIR to run the tests on the full data sets")
    return FULL_DATA
