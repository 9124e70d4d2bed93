"""What each study of the suite trains, and on which data."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments import physionet, qm9
from rpe_jax.study import Variant

Options = Mapping[str, Any]

FOUNDING = {"mnist": "MNIST", "cifar10": "CIFAR-10"}  # the studies of the README's table, with their names there
SPARSE = {fraction: f"sparse-cayley(fraction={fraction})" for fraction in (0.05, 0.2, 0.5)}
ROTARY = ("rope", "rope-mixed", "cayley", "reflection", *SPARSE.values())
SAME_START = "base=10,directions=axial"  # with these options, each of ROTARY starts as the same function


class Folders(NamedTuple):
    """The folder that holds the data sets, if one was named, and the suite's own."""

    data: Path | None
    out: Path


class Study(NamedTuple):
    """One comparison.

    Attributes:
        title: the data and the score, for the table.
        data: returns the options that read the data.
        variants: the rows of the table. Their frequencies start from the same range.
        baseline: the label of the row that differences are from.
        training: further options of `StudyConfig`.
        transfers: other conditions in which the trained models are scored, as options of `evaluate_run`, by title.
    """

    title: str
    data: Callable[[Folders], Options]
    variants: Sequence[Variant]
    baseline: str
    training: Options
    transfers: Mapping[str, Options] = {}


def _built_in(name: str) -> Callable[[Folders], Options]:
    return lambda folders: {"data": name, "data_dir": folders.data}


def _qm9(folders: Folders) -> Options:
    folder = folders.out / "molecules"
    qm9.ensure_sample(folder)
    return qm9.options(folder)


def _physionet(folders: Folders) -> Options:
    return physionet.options((folders.data or Path()) / "physionet2012")


def _osuleaf(folders: Folders) -> Options:
    return {"data": str((folders.data or Path()) / "ucr/OSULeaf/OSULeaf_TRAIN.ts")}


def _arrays(name: str, **options: Any) -> Callable[[Folders], Options]:
    return lambda folders: {"data": str((folders.data or Path()) / "3d" / name), **options}


def _by_spec(*specs: str) -> list[Variant]:
    return [Variant(spec, label=spec) for spec in specs]


def _by_name(*specs: str) -> list[Variant]:
    """Label each encoding without its options."""
    return [Variant(spec, label=spec.partition("(")[0]) for spec in specs]


def _with_depth(encoding: str, uses: Sequence[str] = ("none", "channel", "coordinate", "both")) -> list[Variant]:
    return [Variant(encoding, label=f"{encoding}, {use}", options={"depth_as": use}) for use in uses]


STUDIES = {
    "mnist": Study(
        title="MNIST, accuracy in %",
        data=_built_in("mnist"),
        variants=_by_spec(*ROTARY),
        baseline="rope-mixed",
        training={"rotary_defaults": SAME_START},
    ),
    "cifar10": Study(
        title="CIFAR-10, accuracy in %",
        data=_built_in("cifar10"),
        variants=_by_spec(*ROTARY, "none", "learned", "relative-bias"),
        baseline="rope-mixed",
        training={"rotary_defaults": SAME_START, "embed_dim": 64, "num_heads": 4, "epochs": 4, "learning_rate": 6e-3},
    ),
    "linear": Study(
        title="CIFAR-10 with linear attention, accuracy in %",
        data=_built_in("cifar10"),
        variants=_by_name("rope-mixed", "cayley"),
        baseline="rope-mixed",
        training={
            "architectures": ("linear",),
            "embed_dim": 64,
            "num_heads": 4,
            "depth": 3,
            "batch_size": 64,
            "epochs": 1,
            "learning_rates": (3e-3, 6e-3, 1.2e-2),
        },
    ),
    "shakespeare": Study(
        title="Shakespeare, loss in nats",
        data=_built_in("shakespeare"),
        variants=_by_name("none", "sinusoidal", "rope", "rope-mixed", "cayley", "alibi"),
        baseline="rope-mixed",
        training={
            "rotary_defaults": "base=10000",
            "context": 64,
            "batch_size": 12,
            "embed_dim": 64,
            "depth": 3,
            "max_steps": 1500,
            "learning_rates": (3e-3, 6e-3, 1.2e-2),
        },
        transfers={"At context 512": {"context": 512}},
    ),
    "qm9": Study(
        title="QM9 HOMO, MAE in meV",
        data=_qm9,
        variants=_by_name("none", "sinusoidal(wavelengths=(1.5,15))", "rope-mixed", "cayley", "distance"),
        baseline="rope-mixed",
        training={
            "rotary_defaults": "wavelengths=(1.5,15)",
            "depth": 3,
            "epochs": 6,
            "learning_rates": (3e-3, 6e-3, 1.2e-2),
        },
    ),
    "physionet": Study(
        title="PhysioNet 2012, AUROC in %",
        data=_physionet,
        variants=_by_name("none", "sinusoidal(wavelengths=(2,200))", "rope", "cayley", "alibi"),
        baseline="rope",
        training={
            "rotary_defaults": "wavelengths=(2,200)",
            "position_unit": (3600,),  # hours
            "epochs": 3,
            "learning_rates": (1e-3, 2e-3, 4e-3),
        },
    ),
    "osuleaf": Study(
        title="OSULeaf, accuracy in %",
        data=_osuleaf,
        # A token is 8 steps, hence ALiBi's scale.
        variants=_by_name("none", "sinusoidal(wavelengths=(16,850))", "rope", "cayley", "alibi(scale=0.125)"),
        baseline="rope",
        training={"rotary_defaults": "wavelengths=(16,850)", "learning_rates": (1.5e-3, 3e-3, 6e-3)},
    ),
    "rgbd": Study(
        title="NYU Depth V2, mean IoU in %",
        data=_arrays("nyu-depth-654.npz", task="segmentation"),
        variants=[
            *_with_depth("learned", ("none", "channel")),
            *_with_depth("rope-mixed"),
            *_with_depth("cayley"),
            *_with_depth("circulant"),
        ],
        baseline="rope-mixed, none",
        training={
            "resolution": "48x64",
            "stem": "patch",
            "patch_size": 4,
            "depth": 2,
            "epochs": 8,
            "flip": True,
            "crop_padding": 0,
            "keep": "last",
        },
    ),
    "vessels": Study(
        title="VesselMNIST3D, AUROC in %",
        data=_arrays("vesselmnist3d.npz", volumes=True, metric="auroc"),
        variants=_by_name("none", "learned", "rope", "rope-mixed", "cayley"),
        baseline="rope-mixed",
        training={"resolution": "16x16x16", "patch_size": 4, "epochs": 30, "keep": "last"},
    ),
}
