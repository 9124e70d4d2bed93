"""The entries for PhysioNet 2012 and QM9 read files that are laid out as the published ones."""

import csv

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from experiments import physionet, qm9
from rpe_jax.cli import train
from rpe_jax.cli.entry import run_command
from rpe_jax.training.run.experiment import load_for
from tests.data.samples import molecules, write_stays


def splits_of(dataset):
    return dataset.train, dataset.validation, dataset.test


def test_physionet_pools_the_sets_and_takes_no_input_from_the_outcomes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "physionet2012"
    for seed, name in enumerate("abc"):
        write_stays(folder / f"set-{name}", folder / f"Outcomes-{name}.txt", 12, seed)
    arguments = train.TrainArguments(**physionet.OPTIONS)
    dataset = load_for(arguments, arguments.data)
    assert sum(map(len, splits_of(dataset))) == 36
    assert dataset.reading.features == len(["Age", "HR", "Temp"])


@pytest.fixture
def qm9pack(tmp_path, monkeypatch):
    """A package of 40 molecules in two tables. Each one's HOMO, in hartree, is minus its widest distance."""
    data = tmp_path / "packages/qm9pack/data"
    data.mkdir(parents=True)
    (data.parent / "__init__.py").touch()
    for part in (1, 2):
        with (data / f"qm9_part{part}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["XYZ_file", "Elements", "XYZ_Ang", "HOMO_au"])
            for name, (elements, positions) in molecules(20, part).items():
                table.writerow([f"{name}.xyz", elements, positions.tolist(), -pdist(positions).max()])
    monkeypatch.syspath_prepend(tmp_path / "packages")


@pytest.mark.usefixtures("qm9pack")
def test_qm9_writes_a_sample_whose_labels_are_its_molecules_own_in_mev(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(qm9, "MOLECULES", 30)
    datasets = []
    monkeypatch.setattr(train, "run_train", lambda arguments: datasets.append(load_for(arguments, arguments.data)) or 0)
    assert run_command("qm9", train.TrainArguments, qm9.run, [], **qm9.OPTIONS) == 0
    splits = splits_of(datasets[0])
    assert sum(map(len, splits)) == 30
    for split in splits:
        widest = [pdist(points[real]).max() for points, real in zip(split.positions, split.mask, strict=True)]
        np.testing.assert_allclose(split.labels, -27_211.386 * np.array(widest), rtol=1e-5)


def test_qm9_names_the_package_that_it_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(qm9.importlib.util, "find_spec", lambda name, package=None: None)
    assert run_command("qm9", train.TrainArguments, qm9.run, [], **qm9.OPTIONS) == 2
    assert "pip install qm9pack" in capsys.readouterr().err
