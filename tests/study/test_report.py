import csv
import dataclasses
import html.parser
import io
import json
import os
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from rpe_jax import UsageError
from rpe_jax.study import Report, Variant
from rpe_jax.study.folder import Failure, record_failure
from tests.study.made_up import planned, tiny_dataset, write_run, write_study

ACCURACIES = [[0.90, 0.92, 0.91], [0.95, 0.971, 0.962], [0.91, 0.90, 0.92]]
ENCODINGS = ["rope", "sparse-cayley(fraction=0.5)", "sparse-cayley"]
LABELS = ["_a $x^$ <script>alert(1)</script> &amp;", "=1|2 [/red] \\input{x} 100% #~ *b* `c`", "-é ß θ 日本 '\"--"]


@pytest.fixture
def study(tmp_path):
    return write_study(tmp_path / "study", ACCURACIES, encodings=ENCODINGS, probes=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "a & <b>_$"
    write_study(
        folder, ACCURACIES, variants=[Variant(e, label=x) for e, x in zip(ENCODINGS, LABELS, strict=True)], probes=True
    )
    return Report(folder).write().parent


def variants(folder, **options):
    return Report(folder, **options).to_json()["variants"]


def problems(folder):
    return [(problem["run"].rpartition("/")[2], problem["status"]) for problem in Report(folder).to_json()["problems"]]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_a_moved_study_reports_accuracy_and_probes(study, tmp_path):
    report = Report(shutil.move(study.folder.path, tmp_path / "moved"))
    rows = report.to_json()["variants"]
    assert [row["encoding"] for row in rows] == ENCODINGS
    assert [row["verdict"] for row in rows] == ["baseline", "better", "no detectable difference"]
    expected = stats.ttest_rel(ACCURACIES[1], ACCURACIES[0]).confidence_interval()
    assert rows[1]["difference_interval"] == pytest.approx(expected)
    assert rows[1]["probes"]["shuffled accuracy"]["difference_interval"] == pytest.approx([x / 2 for x in expected])
    frame = report.to_dataframe()
    assert frame["difference_low"][1] == pytest.approx(expected.low)
    assert frame["attention distance, layer 1: difference"][1] == pytest.approx(0.153)
    for text in (report.to_markdown(), report.to_latex()):
        assert all(part in text for part in ("+5.10", "+2.55", "+0.153", "no pixels"))


def test_the_encoding_none_does_not_read_as_no_variant(tmp_path):
    write_study(tmp_path / "study", ACCURACIES[1::-1], encodings=["rope", "none"])
    assert str(Report(tmp_path / "study")) == "Worse than rope: 'none'."


def test_the_headline_says_that_one_seed_is_too_few(tmp_path):
    write_study(tmp_path / "study", [[0.5, None], [0.6, None], [None, 0.7]], encodings=["rope", "cayley", "alibi"])
    assert str(Report(tmp_path / "study")) == (
        "One seed is not enough to compare cayley with rope. Train more seeds, as with compare --seeds 5. "
        "No seed has finished for both rope and: alibi."
    )


@pytest.mark.parametrize("other", [{"sweep_examples": 10}, {"offset": [9.0, 9.0]}])
def test_probes_with_other_options_are_not_pooled(study, other):
    for index, path in enumerate(sorted(study.folder.path.glob("runs/*/*/probes/probes.json"))):
        usual = json.loads(path.read_text()) | {"sweep_examples": 100, "offset": [1.0, 1.0]}
        path.write_text(json.dumps(usual if index else usual | other))
    assert problems(study.folder.path) == [("seed0", "probes left out")]
    rows = variants(study.folder.path)
    assert [(row["seeds"], row["probes"]["shuffled accuracy"]["seeds"]) for row in rows] == [(3, 2), (3, 3), (3, 3)]


def test_another_baseline(study):
    rows = variants(study.folder.path, baseline=ENCODINGS[1])
    assert [(row["label"], row["verdict"]) for row in rows[:2]] == [(ENCODINGS[1], "baseline"), ("rope", "worse")]
    with pytest.raises(UsageError, match="Did you mean 'rope'"):
        Report(study.folder.path, baseline="rop")


def test_a_plain_folder_pools_by_content(tmp_path):
    config = planned(tmp_path / "plan", encodings=["sparse-cayley"]).pending()[0].config
    runs = {"a": {}, "b/x": {"seed": 1, "encoding": "sparse-cayley(fraction=0.1)"}, "c": {"epochs": 3}, "copy": {}}
    for name, changes in (runs | {"tuning": {"skip_test": True}}).items():
        write_run(dataclasses.replace(config, out=tmp_path / "runs" / name, **changes), 0.5)
    found = [(row["label"], row["seeds"]) for row in variants(tmp_path / "runs")]
    assert found == [("sparse-cayley", 2), ("sparse-cayley [epochs=3]", 1)]
    assert sorted(problems(tmp_path / "runs")) == [("copy", "left out"), ("tuning", "left out")]


def test_runs_on_different_data_are_never_pooled(study):
    other, config = tiny_dataset(seed=1), planned(study.folder.path, encodings=["rope"], seeds=4).pending()[0].config
    write_run(config, 0.1, other)
    with pytest.raises(UsageError, match="never pooled"):
        Report(study.folder.path)
    assert [row["mean"] for row in variants(study.folder.path, data=other.fingerprint)] == [0.1]
    assert variants(study.folder.path, data=study.dataset.fingerprint)[0]["mean"] == pytest.approx(0.91)


def test_a_failed_baseline_and_damaged_runs_are_shown(tmp_path):
    plan = write_study(tmp_path, [[None, None, None], [0.5, 0.6, 0.7]], encodings=["rope", "none"])
    record_failure(plan.folder.run(plan.wanted[0], 0), Failure("training", "The loss is nan"))
    (plan.folder.run(plan.wanted[1], 1) / "result.json").write_text("{")
    (plan.folder.run(plan.wanted[1], 2) / "config.json").write_text('{"format_version": 1, "model": 3}')
    statuses = [("seed0", "failed"), ("seed1", "not started"), ("seed2", "not started")]
    assert problems(tmp_path) == [("seed2", "unreadable"), ("seed1", "unreadable"), *statuses]
    row = variants(tmp_path)[1]
    assert (row["mean"], row["interval"], row["difference"]) == (0.5, None, None)
    page = Report(tmp_path).write().read_text("utf-8")
    assert "The loss is nan" in page and "has no finished run" in page


def test_probes_that_name_no_metric_are_of_accuracy(study):
    for path in study.folder.path.rglob("probes.json"):
        path.write_text(path.read_text().replace('"metric": "accuracy", ', ""))
    assert Report(study.folder.path).to_json()["probe_metric"] == "accuracy"
    assert planned(study.folder.path, encodings=ENCODINGS, probes=True).pending() == []


def test_times_are_interleaved_only_if_all_variants_were(study):
    samples = {
        entry.folder: {"train_step_ms": [9, 10, 50], "inference_ms": [2], "startup_seconds": 1}
        for entry in study.wanted
    }
    for timed, expected in ((samples, ("interleaved", 4, 2)), (dict([*samples.items()][:2]), ("separate", 44, 3))):
        study.folder.timing.write_text(json.dumps({"device": "cpu", "devices": 1, "variants": timed}))
        summary = Report(study.folder.path).to_json()
        row = summary["variants"][0]
        assert (summary["timing"], row["train_seconds"], row["inference_ms_per_batch"]) == expected


def test_the_table_of_costs_shows_the_compiling_of_all_runs(study):
    report = Report(study.folder.path)
    row = report.to_json()["variants"][0]
    assert row["compile_seconds"] == 7 * len(row["runs"])
    assert "Compiling, s" in report.to_markdown()


def test_a_report_imports_nothing_that_its_files_name(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()")
    for path in [study.folder.path / "study.json", *tmp_path.rglob("config.json")]:
        path.write_text(path.read_text().replace('"rope', '"planted:Mine'))
    report = Report(study.folder.path)
    assert "time" in report.figures() and report.to_json()["variants"][0]["encoding"] == "planted:Mine"
    assert "planted" not in sys.modules and not (tmp_path / "imported").exists()


def test_the_figures_draw_the_results(study):
    figures = Report(study.folder.path).figures()
    sparse = figures["sparsity"].axes[0].lines[0].get_xydata()
    assert sparse.ravel().tolist() == pytest.approx([0.1, 0, 0.5, 5.1])
    assert figures["forest"].axes[0].containers[0][0].get_xdata()[0] == pytest.approx(5.1)


@pytest.mark.slow
def test_labels_stay_text_in_html_markdown_and_csv(written):
    page = Page((written / "report.html").read_text("utf-8"))
    markdown = Page(MarkdownIt().enable("table").render((written / "report.md").read_text("utf-8")))
    for each in (page, markdown):
        assert set(LABELS) <= set(each.texts)
        assert not {"script", "b", "em", "code", "a", "link"} & {tag for tag, _ in each.tags}
    assert [attributes["src"][:14] for _, attributes in page.tags if "src" in attributes] == ["data:image/png"] * 4
    assert len(list(written.glob("*.png"))) == 4
    rows = list(csv.DictReader(io.StringIO((written / "report.csv").read_text("utf-8-sig"))))
    assert [row["label"] for row in rows] == [LABELS[0], f"'{LABELS[1]}", f"'{LABELS[2]}"]
    assert float(rows[2]["difference_low"]) < 0


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_latex_compiles_with_its_labels_as_text(written):
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (written / "paper.tex").write_text(paper)
    for name in ("report", "paper"):
        subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name], cwd=written, check=True)
    text = subprocess.run(["pdftotext", "report.pdf", "-"], cwd=written, capture_output=True, text=True).stdout
    assert all(part in text for part in ("[/red] \\input{x} 100% #", "<script>", "[U+65E5]", "+5.10"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_labels_as_text(written, tmp_path):
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "dump-dom"]
    flags += [
        "disable-component-update",
        "disable-sync",
        "host-resolver-rules=MAP * ~NOTFOUND",
        f"user-data-dir={tmp_path}",
    ]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (written / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout)
    assert set(LABELS) <= set(page.texts) and "script" not in dict(page.tags)
