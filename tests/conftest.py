"""Settings for the whole suite: strict broadcasting, quick compiling, seeded property tests, no downloads."""

import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from rpe_jax.data.builtin import download
from rpe_jax.testing import probe
from tests.compilation import ALWAYS_OPTIMISED, compile_quickly, optimisations

pytest_plugins = ["tests.skips", "tests.torchvision_ops"]

jax.config.update("jax_numpy_rank_promotion", "raise")
# Training uses one of these unless a test asks for more. Commands leave a chosen number alone, so no test's result
# depends on the machine's cores, or on which test came first.
jax.config.update("jax_num_cpu_devices", 4)
if not ALWAYS_OPTIMISED:
    compile_quickly()
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FULL_DATA = os.environ.get("RPE_JAX_DATA_DIR")
if FULL_DATA:
    FULL_DATA = os.path.abspath(FULL_DATA)  # noqa: PTH100


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's cache and data folders out of every test and of the commands that tests start."""
    os.environ.pop("RPE_JAX_DATA_DIR", None)  # not at import, or parallel workers would not inherit it
    os.environ["RPE_JAX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """Share compiled programs among the workers and their commands. RPE_JAX_TEST_CACHE keeps them between runs."""
    session_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_folder = session_folder.parent
    compiled = Path(os.environ.get("RPE_JAX_TEST_CACHE", session_folder / "compiled")).absolute()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(compiled)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def no_downloads():
    """Fail any test that would contact a data set's real host."""
    probe = download._probe

    def loopback_only(url):
        assert url.startswith("http://127.0.0.1:"), f"the test would have contacted {url}"
        probe(url)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(download, "_probe", loopback_only)
        yield


@pytest.fixture(autouse=ALWAYS_OPTIMISED)
def optimised_checker(monkeypatch):
    """`check_encoding` switches the optimisations off itself."""
    monkeypatch.setattr(probe, "_compiler_options", lambda: {"xla_allow_excess_precision": False})


@pytest.fixture
def quick_compile():
    """Skip the optimisations that take far longer than a tiny model's few steps."""
    with optimisations(on=False):
        yield


@pytest.fixture
def optimised():
    """Compile as users do, for a test that trains for long or looks at the compiled program."""
    with optimisations(on=True):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny data folder, and a run on it that is trained when first asked for. Copy it before you change it."""
    from tests.training.runs import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def full_data_dir():
    """The folder of the full data sets. Only tests that ask for it see it."""
    if not FULL_DATA:
        pytest.skip("set RPE_JAX_DATA_DIR to run the tests on the full data sets")
    return FULL_DATA
