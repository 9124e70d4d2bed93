import numpy as np

from experiments import fine_tuning
from rpe_jax.cli.entry import run_command


def test_the_study_gets_a_balanced_part_of_the_data(monkeypatch):
    studies = []
    monkeypatch.setattr(fine_tuning, "compare", lambda config, dataset: studies.append((config, dataset)))
    monkeypatch.setattr(fine_tuning.command, "show_report", lambda report, form: None)
    words = ["--data", "mnist-5k", "--encodings", "cayley", "--examples", "50", "10", "20"]
    assert run_command("fine_tuning", fine_tuning.Arguments, fine_tuning.run, words) == 0
    ((config, data),) = studies
    assert (config.data, config.encodings, data.name) == (None, ("cayley",), "part of mnist-5k")
    assert [set(np.bincount(split.labels)) for split in (data.train, data.validation, data.test)] == [{5}, {1}, {2}]
