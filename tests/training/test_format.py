"""A run that format version 1 stored must keep opening and resuming.

`format-1.tar.xz` holds an unfinished run with Muon on generated images, and the figures with which it ended when it
was resumed. `python -m tests.training.test_format` wrote it. If these tests fail, mend the code, not the archive.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

from rpe_jax.data import Dataset, Split
from rpe_jax.training import ExperimentConfig, load_model, run_experiment
from tests.nn.oracle import call
from tests.training.runs import stopping_at

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
PIXELS = np.random.RandomState(0).randint(0, 256, (40, 2, 4, 1)).astype(np.uint8)  # a stream that NumPy has frozen
EXAMPLES = Split(PIXELS, (PIXELS[:, 0, 0, 0] > PIXELS[:, 0, 2, 0]).astype(int))
DATA = Dataset("corners", *map(EXAMPLES.take, (slice(32), slice(32, 36), slice(36, 40))), ("right", "left"))
SIZES = {"patch_size": 2, "embed_dim": 4, "num_heads": 1, "depth": 1, "mlp_ratio": 1, "pool": "class"}


def train(run):
    options = {"epochs": 2, "batch_size": 4, "optimizer": "muon", "learning_rate": 0.03}
    return run_experiment(ExperimentConfig(encoding="cayley", out=run, **SIZES, **options), dataset=DATA)


def logits(run):
    return call(load_model(run), PIXELS[:3].astype(np.float32) / 128 - 1).tolist()


@pytest.mark.usefixtures("quick_compile")
def test_it_opens_and_resumes(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    np.testing.assert_allclose(logits(tmp_path / "run"), expected.pop("logits"), atol=1e-5)
    result = train(tmp_path / "run")
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def write_archive(folder):
    with stopping_at(3):
        train(folder / "run")
    (folder / "run/.lock").unlink(missing_ok=True)
    result = train(shutil.copytree(folder / "run", folder / "resumed"))
    expected = {name: result[name] for name in ("resumed_from_step", "steps", "validation_loss", "test_loss")}
    (folder / "expected.json").write_text(json.dumps(expected | {"logits": logits(folder / "run")}))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("run", "expected.json"):
            archive.add(folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_archive(Path(folder))
