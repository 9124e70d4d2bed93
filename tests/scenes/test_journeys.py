"""RGB-D images, masks and volumes go through every command."""

import csv
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

from rpe_jax.cli import main
from rpe_jax.data import Dataset
from rpe_jax.training import ExperimentConfig, predict, run_experiment
from tests.pretrained.checkpoints import write_checkpoint
from tests.scenes.samples import COLOURS, NAMES, SMALL, rooms, run, tubes, write_rooms

pytestmark = pytest.mark.slow
STUDY = """
data = "rooms"
task = "segmentation"
depth_as = "both"
encodings = ["learned", "cayley"]

[[variants]]
encoding = "cayley"
depth_as = "none"
label = "RGB"
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(command, *arrays):
    run(f"{command} --out model.jax --platforms cpu")
    return np.asarray(jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(*arrays))


def refusal(command, capsys):
    capsys.readouterr()
    assert main(command.split()) == 2
    return " ".join(capsys.readouterr().err.split())


def test_files_with_masks_and_depth(capsys):
    write_rooms(Path("rooms"), rooms(40))
    options = "--resolution 8x12 --patch-size 4 --stem patch --flip --crop-padding 1 --learning-rate 0.03 --epochs 25"
    trained = run(f"train --data rooms --task segmentation {SMALL} {options} --devices 2 --out run")
    assert trained["test_metrics"]["mean_iou"] > 0.9  # which needs edges within the patches
    evaluated = run("evaluate run")
    assert evaluated["test_metrics"] == pytest.approx(trained["test_metrics"], rel=1e-4)
    assert np.mean(list(evaluated["per_class_iou"].values())) == pytest.approx(evaluated["test_metrics"]["mean_iou"])
    assert Path(evaluated["picture"]).exists()
    larger = run("evaluate run --resolution 16x24 --coordinates rescaled")
    assert larger["class_examples"] == evaluated["class_examples"]
    assert 0.5 < larger["test_metrics"]["mean_iou"] != evaluated["test_metrics"]["mean_iou"]

    new = rooms(3, seed=1)
    write_rooms(Path("new"), new)
    masks = np.stack([Image.open(row["mask"]) for row in run("predict run new --out predicted")])
    known = new["labels"] >= 0
    scored = run("evaluate run --data new")["test_metrics"]["mean_iou"]
    assert scored == pytest.approx(jaccard_score(new["labels"][known], masks[known], average="macro"))
    np.testing.assert_array_equal([row["mask"] for row in predict("run", new["images"], depth=new["depth"])], masks)
    np.testing.assert_array_equal(exported("export run", new["images"], np.float32(new["depth"])).argmax(-1), masks)
    write_rooms(Path("large"), rooms(1, (21, 30)))
    assert Image.open(run("predict run large/images/000.png")[0]["mask"]).size == (30, 21)

    assert "masks replace no file" in refusal("predict run new --out predicted", capsys)
    assert run("predict run large")[0]["mask"] == "run/masks-2/000.png"
    np.savez("metres.npz", images=new["images"], depth=new["depth"] / 1000)
    assert "in the unit of training" in refusal("predict run metres.npz", capsys)
    Path("new/depth/001.png").unlink()
    assert "001.png has no depth map" in refusal("predict run new", capsys)

    probed = run("probe run --shifts 1 --resolutions 12x12 --radii 1 --neighbours")
    assert probed["mean_iou"] == pytest.approx(trained["test_metrics"]["mean_iou"], rel=1e-4)
    assert probed["scores"]["shifted 1 px"] > 0.8  # the masks have moved too
    assert "attention-maps.png" in probed["pictures"]


def test_one_study_compares_the_uses_of_depth(capsys):
    colours = "\n".join(f"{name},#{colour.tobytes().hex()}" for name, colour in zip(NAMES, COLOURS, strict=True))
    write_rooms(Path("rooms"), rooms(30), lambda mask: Image.fromarray(COLOURS[mask.clip(0)]), colours)
    Path("study.toml").write_text(STUDY, "utf-8")
    report = run(f"compare study.toml {SMALL} --stem patch --max-steps 2 --seeds 2 --workers 1 --no-timing --out study")
    assert report["metric"] == "mean_iou"
    assert not report["problems"]
    assert all(variant["interval"] for variant in report["variants"])
    assert "depth_as=both, not channel" in Path("study/report/report.md").read_text("utf-8").replace("\\", "")
    with Path("study/report/predictions.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 3 * 2 * 6

    Image.fromarray(rooms(1, seed=1)["images"][0]).save("photo.png")
    (row,) = run("predict study photo.png --variant RGB")  # which needs no depth
    found = np.asarray(Image.open(row["mask"]).convert("RGB"))
    assert [(found == colour).all(axis=-1).mean() for colour in COLOURS] == list(row["shares"].values())
    refused = refusal("train --data rooms --task segmentation --encoding learned --depth-as coordinate", capsys)
    assert "needs a rotation or a bias" in refused


def test_a_pretrained_backbone_takes_depth_and_masks():
    write_checkpoint(Path("backbone"), "dinov2", head=False)
    np.savez("rooms.npz", **rooms(30))
    options = "--pretrained backbone --encoding cayley --tune encoding --resolution 8 --learning-rate 0.03 --epochs 15"
    result = run(f"train --data rooms.npz --task segmentation {options} --out run")
    assert result["test_metrics"]["mean_iou"] > 0.7
    assert np.shape(predict("run", "rooms.npz")[0]["mask"]) == (8, 12)


def score(data, **options):
    small = {"embed_dim": 24, "num_heads": 1, "depth": 2, "optimizer": "adamw", "learning_rate": 3e-3, "stem": "patch"}
    config = ExperimentConfig(**small, **options, batch_size=32, epochs=20, out=f"run{len(list(Path().iterdir()))}")
    return run_experiment(config, dataset=data, progress=False)["test_accuracy"]


def test_only_the_third_axis_of_a_volume_solves_a_task(optimised):
    arrays = tubes(1000)
    data = Dataset.from_arrays(arrays["images"], arrays["labels"], volumes=True)
    assert score(data, encoding="cayley", patch_size="1x4x4") > 0.9
    assert score(data, encoding="none", patch_size="1x4x4") < 0.7


def test_only_depth_as_a_coordinate_solves_a_task(optimised):
    """Is the bright half of the image nearer than the dark one?"""
    rng = np.random.default_rng(0)
    labels = np.arange(500) % 2
    bright = rng.permuted(np.tile([0, 0, 1, 1], (500, 1)), axis=1).reshape(500, 2, 2).repeat(2, 1).repeat(2, 2)
    depth = rng.uniform(2, 4, (500, 1, 1)) + (bright == labels[:, None, None])
    images = (200 * bright + rng.integers(0, 30, bright.shape)).astype(np.uint8)
    data = Dataset.from_arrays(images, labels, depth=depth)
    assert score(data, encoding="cayley", patch_size=2, depth_as="coordinate") > 0.9
    assert score(data, encoding="cayley", patch_size=2, depth_as="none") < 0.7


def test_volumes_from_compare_to_predict(capsys):
    arrays = tubes(40, (6, 8, 8))
    parts = {"train": slice(24), "val": slice(24, 30), "test": slice(30, 40)}
    stored = {f"{part}_images": arrays["images"][rows] for part, rows in parts.items()}
    np.savez(
        "medmnist.npz", **stored, **{f"{part}_labels": arrays["labels"][rows, None] for part, rows in parts.items()}
    )
    options = f"--volumes --patch-size 2x4x4 --rotate --flip --cutmix 1 {SMALL} --max-steps 2 --seeds 1 --workers 1"
    report = run(f"compare --data medmnist.npz --encodings learned rope {options} --no-timing --out study")
    assert not report["problems"]
    folder = Path("study", report["variants"][0]["runs"][0]["run"])
    np.save("one.npy", arrays["images"][0])
    (row,) = run("predict study one.npy --variant learned")
    logits = exported(f"export {folder}", arrays["images"][:1, ..., None])
    np.testing.assert_allclose(jax.nn.softmax(logits)[0], list(row["probabilities"].values()), atol=1e-5)
    Image.fromarray(arrays["images"][0, 0]).save("slice.png")
    assert "takes volumes" in refusal(f"predict {folder} slice.png", capsys)
    assert run(f"evaluate {folder} --resolution 4x12x8")["resolution"] == [4, 12, 8]
    assert run(f"probe {folder} --radii 1 --neighbours")["pictures"]


@pytest.mark.parametrize("task", ["segmentation", "token-classification", "regression"])
def test_the_tasks_of_a_video(task):
    clips = np.random.default_rng(0).integers(0, 256, (20, 4, 8, 8, 3), np.uint8)
    labels = {"segmentation": clips[..., 0] > 127, "token-classification": clips[:, ::4, ::4, ::4, 0] // 128}
    np.savez("clips.npz", images=clips, labels=labels.get(task, clips.mean(axis=(1, 2, 3, 4))))
    trained = run(f"train --data clips.npz --task {task} {SMALL} --attention-radius 1.5 --max-steps 2 --out run")
    assert run("evaluate run")["test_metrics"] == pytest.approx(trained["test_metrics"], rel=1e-4)
    rows = run("predict run clips.npz")
    assert len(rows) == 20
    if task == "segmentation":
        assert np.load(rows[0]["mask"]).shape == (4, 8, 8)
