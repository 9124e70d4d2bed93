"""What a report says of examples, baselines, confounds and failures, and predicting with a whole study."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from rpe_jax import UsageError, study, training
from rpe_jax.cli import main
from rpe_jax.study import Report, StudyConfig, Variant, compare
from rpe_jax.study.folder import Failure, record_failure
from rpe_jax.study.plan import FoldPlan
from rpe_jax.tasks import TASKS
from tests.study.made_up import DATASET, TINY, planned, write_run, write_study
from tests.training.runs import edit_json
from tests.training.test_keeping import write_patients

OPTIONS = {"embed_dim": 16, "depth": 1, "num_heads": 2, "optimizer": "adamw", "epochs": 2, "timing": False}


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    table = write_patients(tmp_path_factory.mktemp("answers") / "stays.csv", 60)
    variants = [Variant("none"), Variant("rope", label="=RoPE")]
    config = StudyConfig(**OPTIONS, data=str(table), variants=variants, folds=2, seeds=2, out=table.parent / "study")
    return compare(config), table


@pytest.mark.slow
def test_a_cross_validation_joins_its_predictions_out_of_fold(folded):
    report, _ = folded
    summary = report.to_json()
    rows = pd.read_csv(report.folder / "report/predictions.csv")
    assert rows.groupby(["variant", "seed"]).example.nunique().to_dict() == {
        (variant, seed): 60 for variant in ("none", "'=RoPE") for seed in (0, 1)
    }
    assert rows.groupby("group").fold.nunique().max() == 1
    own = rows[rows.variant == "'=RoPE"]
    by_fold = (own.target == own.prediction).groupby(own.fold).mean()
    rope = summary["variants"][1]
    assert rope["mean"] == pytest.approx(by_fold.mean())
    assert rope["interval"][0] <= rope["seed_interval"][0] <= rope["seed_interval"][1] <= rope["interval"][1]
    assert rope["interval"][1] - rope["mean"] > 0.08  # the error of 60 examples
    assert "choice of test groups" in report.to_markdown()
    results = [json.loads(path.read_text()) for path in report.folder.glob("fold*/runs/none*/seed0/result.json")]
    assert summary["linear_baseline"]["auroc"] == pytest.approx(
        np.mean([r["linear_baseline"]["auroc"] for r in results])
    )


@pytest.mark.slow
def test_a_study_predicts_the_mean_of_the_runs_that_are_best_on_validation(folded, tmp_path, capsys):
    report, table = folded
    folder = shutil.copytree(report.folder, tmp_path / "study")
    for path in folder.glob("fold*/runs/*/*/result.json"):
        is_rope = "rope" in path.parts[-3]
        edit_json(path, lambda record, x=is_rope: record["validation_metrics"].update(accuracy=0.5 + x / 4))
        edit_json(path, lambda record, x=is_rope: record["test_metrics"].update(accuracy=0.5 - x / 4))

    def risks(rows):
        return np.array([row["probabilities"]["lived"] for row in rows])

    single = [risks(training.predict(run, table, devices=1)) for run in folder.glob("fold*/runs/rope*/seed?")]
    assert len(single) == 4
    assert main(["predict", str(folder), str(table), "--json", "--devices", "1"]) == 0
    assert risks(json.loads(capsys.readouterr().out)) == pytest.approx(np.mean(single, axis=0))
    assert risks(study.predict(folder, table, variant="none", devices=1)) != pytest.approx(np.mean(single, axis=0))
    with pytest.raises(UsageError, match="variant 'nope'"):
        study.predict(folder, table, variant="nope")


@pytest.mark.slow
def test_a_damaged_file_of_predictions_or_a_missing_jackknife_is_named(folded, tmp_path, caplog):
    folder = shutil.copytree(folded[0].folder, tmp_path / "study")
    run = next(folder.glob("fold0/runs/none*/seed0"))
    (run / "predictions.csv").write_text("example;variant\n1;2\n")
    (run / "jackknife.json").unlink()
    report = Report(folder)
    report.write()
    assert "predictions.csv lacks the run fold0/runs/none" in caplog.text
    row = report.to_json()["variants"][1]
    assert row["interval"] == row["seed_interval"]
    assert "over folds alone" in report.to_markdown()


@pytest.mark.parametrize("name", ["regression", "multi-label", "token-classification"])
def test_runs_are_averaged_in_probabilities_or_in_the_users_units(name):
    fields = {"mean": (5.0, 1.0), "std": (2.0, 3.0)} if name == "regression" else {}
    task = TASKS[name](names=("a", "b"), **fields)
    outputs = np.random.default_rng(0).normal(size=(3, 4, 2) if task.per_token else (3, 2))
    key = "values" if name == "regression" else "probabilities"
    mean = task.describe(task.from_expectation(np.mean([task.expectation(own) for own in outputs], axis=0)))
    assert np.allclose(mean[key]["b"], np.mean([task.describe(own)[key]["b"] for own in outputs], axis=0))


def fail(plan, variant, seeds):
    for seed in seeds:
        record_failure(plan.folder.run(plan.wanted[variant], seed), Failure("training", "The loss is nan", True))


def test_a_variant_with_failed_runs_is_never_better(tmp_path):
    scores = [[0.5, 0.51, 0.5, 0.52, 0.5], [0.9, 0.912, None, None, None], [None] * 5]
    plan = write_study(tmp_path / "study", scores, encodings=["none", "rope", "alibi"])
    assert Report(plan.folder.path).to_json()["variants"][1]["verdict"] == "better"  # its runs are yet to come
    fail(plan, 1, (2, 3, 4))
    fail(plan, 2, range(5))
    for baseline in "none", "rope":
        report = Report(plan.folder.path, baseline=baseline)
        assert [row["verdict"] for row in report.to_json()["variants"]][1:] == [
            "cannot tell, since runs failed",
            "no result",
        ]
        assert "failed runs flatter" in str(report)
        assert "nothing can be told of: alibi" in str(report)


def test_one_test_example_tells_nothing(tmp_path):
    plan = planned(tmp_path / "study", encodings=["none", "rope"], seeds=3)
    for job in plan.pending():
        write_run(job.config, float(job.config.encoding == "rope"), test_examples=1, linear_baseline={"accuracy": 1.0})
        jackknife = {
            "format_version": 2,
            "grouped": False,
            "metrics": {"accuracy": {"scores": [None], "resolution": 1}},
        }
        (job.run / "jackknife.json").write_text(json.dumps(jackknife))
    report = Report(plan.folder.path)
    rope = report.to_json()["variants"][1]
    assert (rope["verdict"], rope["interval"], rope["p_value"]) == ("too few test examples to tell", None, None)
    assert "Too few test examples" in str(report)
    assert "linear" not in str(report)


@pytest.mark.parametrize(
    ("linear", "sentence"), [(0.9, "No variant beats the linear"), (0.8, "No variant clearly beats"), (0.7, None)]
)
def test_the_report_says_when_no_variant_beats_the_linear_baseline(linear, sentence, tmp_path):
    plan = planned(tmp_path / "study", encodings=["none", "rope"], seeds=3)
    for job in plan.pending():
        baselines = {"linear_baseline": {"accuracy": linear}, "baseline_metrics": {"accuracy": 0.49}}
        write_run(job.config, {"none": 0.5, "rope": 0.8}[job.config.encoding] + job.config.seed / 100, **baselines)
    headline = str(Report(plan.folder.path))
    assert sentence in headline if sentence else "linear" not in headline
    assert "Not clearly better than a constant prediction, whose accuracy is 49.00%: 'none'." in headline


def test_a_metric_that_one_class_leaves_undefined_is_said_to_be(tmp_path):
    plan = planned(tmp_path / "study", encodings=["none", "rope"], seeds=2)
    for job in plan.pending():
        write_run(job.config, 1.0, test_metrics={"accuracy": 1.0, "auroc": None})
        (job.run / "predictions.csv").write_text(f'"example","variant","seed"\n"a","x",{job.config.seed}\n')
    report = Report(plan.folder.path, metric="auroc")
    assert "AUROC is undefined on these test examples" in str(report)
    assert report.write().with_name("predictions.csv").read_text().splitlines()[-2:] == ['"a","rope",0', '"a","rope",1']


def test_the_report_names_what_else_differs(tmp_path):
    variants = [Variant("cayley"), Variant("rope"), Variant("rope-mixed"), Variant("cayley(base=50)")]
    variants += [Variant("cayley", options={"depth": 2}), Variant("alibi", options={"depth": 2})]
    plan = write_study(tmp_path / "study", [[0.5, 0.6]] * 6, variants=variants)
    report = Report(plan.folder.path)
    _, rope, mixed, base, deep, both = (row["confounds"] for row in report.to_json()["variants"])
    assert "learned=false, not true" in rope[0]
    assert (mixed, base, deep, both) == ([], [], [], ["depth=2, not 1"])
    assert "## Confounds" in report.to_markdown()


def test_a_study_that_kept_its_last_weights_goes_on_so(tmp_path):
    folder = write_study(tmp_path / "study", [[0.5]], encodings=["none"], keep="last").folder.path
    edit_json(folder / "study.json", lambda record: record["settings"].pop("keep"))
    plan = FoldPlan(StudyConfig(**TINY, out=folder, encodings=["none", "rope"], seeds=2), DATASET)
    assert [job.config.keep for job in plan.pending()] == ["last"] * 3
