"""Studies with made-up results in real folders, for tests that need no training."""

import json
from pathlib import Path

import numpy as np

from rpe_jax.data import Dataset, Split
from rpe_jax.study import StudyConfig
from rpe_jax.study.plan import FoldPlan
from rpe_jax.training.options.resolution import make_plan
from tests.data.files import examples


def tiny_dataset(name="dots", seed=0):
    train_images, train_labels, test_images, test_labels = examples(80, 100, (8, 8, 1), seed)
    train = Split(train_images, train_labels)
    validation, test = train.take(slice(60, 80)), Split(test_images, test_labels)
    return Dataset(name, train.take(slice(0, 60)), validation, test, tuple("0123456789"))


DATASET = tiny_dataset()
TINY = {"depth": 1, "embed_dim": 16, "num_heads": 2, "patch_size": 4, "batch_size": 20, "optimizer": "adamw"}


def planned(out, dataset=DATASET, **options):
    """Write the `study.json` that `compare` would."""
    plan = FoldPlan(StudyConfig(out=out, **TINY | options), dataset)
    with plan.folder.locked():
        plan.folder.write_manifest(plan.manifest)
    return plan


def write_run(config, accuracy, dataset=DATASET, *, scores=None, **result):
    """The files of a finished run."""
    record = make_plan(config, dataset).to_json() | {"reading": dataset.reading.to_json()}
    rows = [
        {
            "epoch": epoch + 1,
            "step": 100 * epoch + 100,
            "format_version": 2,
            "validation_metrics": {"accuracy": accuracy - 0.1 / 2**epoch},
            "loss_curve": [
                [step, 1 - accuracy + 9 / step**0.7] for step in range(100 * epoch + 5, 100 * epoch + 101, 5)
            ],
        }
        for epoch in range(4)
    ]
    result = {
        "test_accuracy": accuracy,
        "test_examples": 1000,
        "baseline_metrics": None,
        "validation_accuracy": accuracy,
        "validation_loss": 1 - accuracy,
        "parameters": 5000 + len(record["encoding"]),
        "steps": 400,
        "train_seconds": 40.0 + len(record["encoding"]),
        "compile_seconds": 7.0,
        "inference_ms_per_batch": 3.0,
        "device": "cpu",
        "devices": 1,
    } | result
    for split in "test", "validation":
        result.setdefault(f"{split}_metrics", {"accuracy": result[f"{split}_accuracy"]})
    result["validation_metrics"].setdefault("loss", result["validation_loss"])
    out = Path(config.out)
    out.mkdir(parents=True)
    (out / "config.json").write_text(json.dumps({"format_version": 2} | record))
    (out / "result.json").write_text(json.dumps({"format_version": 2} | result))
    (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if scores is not None:
        (out / "probes").mkdir()
        probes = {"format_version": 1, "metric": "accuracy", "scores": scores, "skipped": {"zoom": "no pixels"}}
        (out / "probes/probes.json").write_text(json.dumps(probes))


def write_study(out, accuracies, dataset=DATASET, *, probes=False, **options):
    """`accuracies` has a row for each variant and a column for each seed. None is a run that has not started."""
    plan = planned(out, dataset, seeds=len(accuracies[0]), **options)
    for job, accuracy in zip(plan.runs(plan.wanted), np.array(accuracies, object).ravel(), strict=True):
        if accuracy is not None:
            scores = {"shuffled accuracy": accuracy / 2, "attention distance, layer 1": 3 * accuracy}
            write_run(job.config, accuracy, dataset, scores=scores if probes else None)
    return plan
