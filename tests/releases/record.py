"""Store a release for the tests in this folder: `python -m tests.releases.record COMMIT`.

That commit's own code describes its interface, trains the runs and goes through the journeys.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import rich.progress

import rpe_jax
from rpe_jax.cli import main
from tests.releases import samples
from tests.releases.interface import describe_interface
from tests.releases.models import describe_models
from tests.releases.stored import FOLDER, observe, printed

MODEL = "--embed-dim 8 --num-heads 1 --depth 1 --mlp-ratio 1"
ADAMW = "--epochs 2 --batch-size 8 --optimizer adamw --learning-rate 0.02"
# Every random stream is in use.
PICTURES = (
    f"train --data pets --encoding learned+cayley --patch-size 4 {MODEL} --epochs 2 --batch-size 4 --optimizer muon "
    "--learning-rate 0.01 --crop-padding 1 --flip --dropout 0.1 --label-smoothing 0.1 --seed 3"
)
TABLE = f"train --data events.csv --architecture kat --encoding rope-mixed {MODEL} {ADAMW} --rational-l2 0.001"
FINE_TUNE = f"train --data pets --pretrained backbone --encoding cayley --tune encoding {ADAMW}"
STUDY = f"compare --data pets --encodings rope learned --patch-size 4 {MODEL} {ADAMW} --probes"
SHORT = f"{MODEL} --epochs 2 --batch-size 4 --optimizer adamw --learning-rate 0.02"
# Each of these is stored finished and unfinished, and has new data to label.
RUNS = {
    "text": f"train --data story.txt --encoding rope --context 16 {SHORT}",
    "long": f"train --data stays.csv --labels stays-outcomes.csv --label-column outcome --encoding rope {SHORT}",
    "molecules": f"train --data frames --labels frames.csv --task regression {SHORT}",
    "series": f"train --data train.ts --encoding rope --series-patch 0 {SHORT}",
    "deep": f"train --data scans --encoding rope --patch-size 2 {SHORT}",
}
NEW_DATA = {"long": "new-stays.csv", "molecules": "new.xyz", "series": "new.ts", "deep": "new-scans"}
FOLDS = (
    "compare --data tracks.csv --position-columns latitude longitude --group-column ship --encodings rope none "
    f"--folds 2 {MODEL} {ADAMW}"
)
STOP_AT_STEP = 15  # in the second epoch

# Each journey starts from the stored files. A run without --out shows the name of the default folder.
JOURNEYS = {
    "pictures": ["evaluate pictures", "predict pictures new", "export pictures --out model.jax"],
    "table": ["evaluate table", "predict table new.csv", "export table --out model.jax"],
    "fine-tune": ["evaluate fine-tune", "predict fine-tune new", "export fine-tune --out model.jax"],
    "study": ["report study"],
    "probes": ["probe pictures", "probe table"],
    "resume": [f"{PICTURES} --out unfinished", f"{PICTURES} --out pictures", "evaluate unfinished --resolution 8x12"],
    "extend": [f"{STUDY} --seeds 3 --out study", "report study --baseline learned"],
    "train-pictures": [PICTURES],
    "train-table": [TABLE],
    "train-fine-tune": [FINE_TUNE],
    "plan-study": [f"{STUDY} --seeds 2 --dry-run"],
    "folds": ["report folds", f"{FOLDS} --seeds 2 --out folds"],
    "generate": ["generate text the --temperature 0 --tokens 8"],
}
for name, command in RUNS.items():
    JOURNEYS[name] = [f"evaluate {name}", f"export {name} --out model.jax"]
    JOURNEYS[f"resume-{name}"] = [f"{command} --out unfinished-{name}", f"{command} --out {name}"]
for name, new in NEW_DATA.items():
    JOURNEYS[name].append(f"predict {name} {new}")


def write_files():
    """Generate the data, and train the stored runs, in the current folder."""
    samples.write_pictures(Path("pets"), 32)
    samples.write_pictures(Path("new"), 2)
    samples.write_table(Path("events.csv"), 40)
    samples.write_table(Path("new.csv"), 4)
    samples.write_backbone(Path("backbone"))
    printed(f"{PICTURES} --out pictures")
    printed(f"{TABLE} --out table")
    printed(f"{FINE_TUNE} --out fine-tune")
    printed(f"{STUDY} --seeds 2 --out study")
    train_and_interrupt(f"{PICTURES} --out unfinished")

    samples.write_text(Path("story.txt"))
    samples.write_stays(Path("stays.csv"), 60, untidy=True)
    samples.write_stays(Path("new-stays.csv"), 4, untidy=False)
    labels = samples.write_molecules(Path("frames/train.xyz"), 48, untidy=True)
    labels += samples.write_molecules(Path("frames/test.xyz"), 12, untidy=True)
    Path("frames.csv").write_text("name,gap\n" + labels)
    samples.write_molecules(Path("new.xyz"), 3, untidy=False)
    samples.write_series(Path("train.ts"), 60, untidy=True)
    samples.write_series(Path("test.ts"), 12, untidy=True)
    samples.write_series(Path("new.ts"), 3, untidy=False)
    samples.write_scans(Path("scans"), 10, untidy=True)
    samples.write_scans(Path("new-scans"), 2, untidy=False)
    samples.write_tracks(Path("tracks.csv"))
    for name, command in RUNS.items():
        printed(f"{command} --out {name}")
        train_and_interrupt(f"{command} --out unfinished-{name}")
    printed(f"{FOLDS} --seeds 1 --out folds")


def train_and_interrupt(command):
    """Press Ctrl-C when the progress bar reaches a step."""

    def update(bar, task, *, completed=None, **options):
        if completed == STOP_AT_STEP:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(rich.progress.Progress, "update", update):
        assert main(shlex.split(command)) == 128 + signal.SIGINT


def drop_older_checkpoints():
    """Leave each finished run only its last checkpoint, which halves the archive."""
    for result in list(Path().rglob("result.json")):
        checkpoints = sorted(result.parent.glob("checkpoints/*"), key=lambda path: int(path.name))
        for older in checkpoints[:-1]:
            shutil.rmtree(older)


def write_archive(archive):
    """Pack the current folder, without its figures and without anything that names this machine."""
    here = f"{Path.cwd()}/".encode()
    for report in list(Path().rglob("report")):
        shutil.rmtree(report)
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(Path().rglob("*")):
            if path.is_dir() or path.name in (".lock", "curves.png"):
                continue
            if path.suffix in (".json", ".txt"):
                path.write_bytes(path.read_bytes().replace(here, b""))
            assert here not in path.read_bytes(), path
            member = tarfile.TarInfo(path.as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                packed.addfile(member, file)


def write_record(path, record):
    """Write JSON with a line for each name or command."""
    parts = []
    for title, entries in record.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        parts.append(f" {json.dumps(title)}: {{\n" + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n", "utf-8")


@contextlib.contextmanager
def empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def record_release(checkout, out):
    """Write the four files of a release, in a process that has imported its code."""
    assert Path(rpe_jax.__file__).is_relative_to(checkout)
    out.mkdir(exist_ok=True)
    write_record(out / "interface.json", describe_interface((checkout / "docs/api.md").read_text("utf-8")))
    write_record(out / "models.json", {"models": describe_models()})
    with empty_folder():
        write_files()
        drop_older_checkpoints()
        write_archive(out / "files.tar.xz")
    journeys = {}
    for name, commands in JOURNEYS.items():
        with empty_folder():
            shutil.unpack_archive(out / "files.tar.xz")
            journeys[name] = {command: observe(command) for command in commands}
    resumed = journeys["resume"][JOURNEYS["resume"][0]]["printed"]
    assert resumed["resumed_from_step"] % (resumed["steps"] // resumed["epochs"]), "it stopped at the end of an epoch"
    write_record(out / "journeys.json", journeys)


def check_out_and_record(commit):
    """Unpack the commit's code, and run this module again with that code first on the path."""
    root = FOLDER.parents[1]
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Path(scratch, "checkout")
        packed = Path(scratch, "commit.tar")
        subprocess.run(["git", "archive", "--output", packed, commit, "rpe_jax", "docs/api.md"], cwd=root, check=True)
        shutil.unpack_archive(packed, checkout)
        settings = {"PYTHONPATH": f"{checkout}{os.pathsep}{root}", "RPE_JAX_CACHE_DIR": str(Path(scratch, "cache"))}
        command = [sys.executable, "-m", __spec__.name, commit, checkout]
        subprocess.run(command, cwd=scratch, env=os.environ | settings, check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [commit] if re.fullmatch(r"\w[\w.-]*", commit):
            check_out_and_record(commit)
        case [commit, checkout]:
            record_release(Path(checkout), FOLDER / commit)
        case _:
            sys.exit("usage: python -m tests.releases.record COMMIT_OR_TAG")
