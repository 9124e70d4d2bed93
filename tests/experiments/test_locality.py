"""The locality experiment around a study whose accuracies are planted."""

import json
import types

import numpy as np
import pytest
from scipy import stats

from experiments import locality
from rpe_jax.cli.entry import run_command

PLANTED = {
    ("learned", 0): [0.898, 0.939, 0.917],
    ("learned", 1): [0.901, 0.939, 0.920],
    ("learned", 5): [0.900, 0.940, 0.920],
    ("cayley", 0): [0.70, 0.75, 0.71],
    ("cayley", 1): [0.949, 0.970, 0.958],
    ("cayley", 5): [0.950, 0.970, 0.960],
}


@pytest.fixture
def command(tmp_path, monkeypatch):
    def compare(config):
        variants = []
        for variant in config.all_variants():
            scores = PLANTED[variant.encoding, variant.options["attention_radius"]][: config.seeds]
            runs = [{"seed": seed, "score": score} for seed, score in enumerate(scores)]
            variants.append({"label": variant.label, "runs": runs})
        summary = {"study": "s", "dataset": config.data, "test_examples": 1000, "problems": [], "variants": variants}
        summary["metric"] = "accuracy"
        return types.SimpleNamespace(folder=tmp_path, to_json=lambda: summary)

    (tmp_path / "report").mkdir()
    monkeypatch.setattr(locality, "compare", compare)
    common = ["--data", "mnist-5k", "--encodings", "learned", "cayley"]
    return lambda *words: run_command("locality", locality.Arguments, locality.run, [*common, *words])


def test_each_radius_is_paired_with_its_own_encodings_full_attention(command, tmp_path, capsys):
    assert command("--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert [each["enough_radius"] for each in result["encodings"]] == [0, 1]
    row, test = result["encodings"][1]["radii"][0], stats.ttest_rel(PLANTED["cayley", 0], PLANTED["cayley", 5])
    np.testing.assert_allclose(
        [row["p_value"], *row["difference_interval"]], [test.pvalue, *test.confidence_interval()]
    )
    assert "radius 0 differs by" in (tmp_path / "report/locality.md").read_text()


def test_one_seed_gives_no_answer_and_full_attention_alone_is_refused(command, capsys):
    assert command("--seeds", "1") == 0
    assert "at least two finished seeds" in capsys.readouterr().out
    assert command("--radii", "4.3") == 2
    assert "below 4.24" in capsys.readouterr().err
