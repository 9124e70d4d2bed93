"""What a release wrote keeps working, and its commands keep their results.

`journeys.json` holds commands, and what the release printed and wrote for them. They run again here, on the release's
own run folders and data. If a test fails, fix the code, not the record.
"""

import math
import re
import shutil
from pathlib import Path

import pytest

from tests.releases.stored import FOLDER, RELEASES, TOLERANCE, observe, read_record

# These keys must stay. Their values depend on the machine, or are sentences that may be reworded.
FREE_VALUES = re.compile(
    r".*seconds|.*_ms(_per_batch)?|device|timed_on|jax|notes|skipped|skipped_probes|format_version"
)
# A new run's default folder ends in a hash of its options, of which there may be more now.
HASH = re.compile(r"-[0-9a-f]{6}\b")
# The only keys that may be gone. No release documented them, and `mean`, `interval` and `score` hold their values.
DELETED = re.compile(r"output\.printed\.variants\[\d+]\.(mean_accuracy|accuracy_interval|runs\[\d+]\.test_accuracy)")


def differences(old, new, path="output"):
    """List where `new` lacks a key of `old`, or has another value. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}.{key} is gone" for key in old if key not in new and not DELETED.fullmatch(f"{path}.{key}")]
        for key in old:
            if key in new and not FREE_VALUES.fullmatch(key):
                found += differences(old[key], new[key], f"{path}.{key}")
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for index, each in enumerate(old) for line in differences(each, new[index], f"{path}[{index}]")]
    if isinstance(old, float) and isinstance(new, float):
        same = math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    elif isinstance(old, str) and isinstance(new, str):
        same = HASH.sub("", old) == HASH.sub("", new)
    else:
        same = old == new
    return [] if same else [f"{path} was {old!r}, and is {new!r}"]


def journeys():
    for release in RELEASES:
        for name, steps in read_record(release, "journeys.json").items():
            if name.startswith("train-"):  # a new run, with the upgrade step of CHANGELOG.md
                steps = {re.sub("^train ", "train --keep last ", command): own for command, own in steps.items()}
            trains = any(command.startswith(("train", "compare")) for command in steps)
            yield pytest.param(release, steps, id=f"{release}-{name}", marks=[pytest.mark.slow] * trains)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "steps"), list(journeys()))
def test_a_journey_gives_what_it_gave(tmp_path, monkeypatch, release, steps):
    shutil.unpack_archive(FOLDER / release / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    stored = ("result.json", "config.json", "progress.json", "folds.json")
    finished = [path for path in Path().rglob("*.json") if path.name in stored and "unfinished" not in str(path)]
    finished = {path: path.read_bytes() for path in finished}
    for command, expected in steps.items():
        assert differences(expected, observe(command)) == [], f"rpe-jax {command}"
    rewritten = [path for path, content in finished.items() if path.read_bytes() != content]
    assert rewritten == []


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({"loss": 0.5001, "train_seconds": 9.0, "task": "new"}, []),
        ({"loss": 0.51}, ["output.loss was 0.5, and is 0.51"]),
        ({"loss": math.nan}, ["output.loss was 0.5, and is nan"]),
        ({"rows": [{"label": "dog"}]}, ["output.rows[0].label was 'cat', and is 'dog'"]),
        ({"rows": [{}]}, ["output.rows[0].label is gone"]),
        ({"rows": []}, ["output.rows was [{'label': 'cat'}], and is []"]),
    ],
)
def test_only_new_keys_and_rounding_pass(changes, found):
    old = {"loss": 0.5, "train_seconds": 1.0, "rows": [{"label": "cat"}]}
    assert differences(old, old | changes) == found
