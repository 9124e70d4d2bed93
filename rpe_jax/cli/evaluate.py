"""`rpe-jax evaluate`."""

import dataclasses
from typing import Literal

import tyro

from rpe_jax._sizes import parse_resolution
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.cli.runtime import prepare_jax
from rpe_jax.training import evaluate_run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Score a stored run on the whole test split."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    resolution: str | None = None
    """Resize the images to HEIGHTxWIDTH first, such as 48x64. The patch size must divide both."""
    coordinates: Literal["extended", "rescaled"] = "extended"
    """At that resolution, keep patches one unit apart, or fit them into the trained range. Tables are interpolated."""
    data_dir: str | None = None
    """The folder that holds the data set. Default: RPE_JAX_DATA_DIR."""
    encoding: str | None = None
    """For a run with your own module:Class encoding, its name again: a run's files never cause an import."""
    devices: int | None = None
    """Split each batch over this many devices."""
    json: bool = False
    """Print JSON instead of a table."""


def run(arguments: Arguments) -> int:
    resolution = None if arguments.resolution is None else parse_resolution(arguments.resolution)
    prepare_jax()
    result = evaluate_run(
        arguments.run,
        resolution=resolution,
        coordinates=arguments.coordinates,
        data_dir=arguments.data_dir,
        encoding=arguments.encoding,
        devices=arguments.devices,
    )
    if arguments.json:
        print_json(result)
        return 0
    size = " at {} x {}".format(*result["resolution"]) if result["resolution"] else ""
    size += ", coordinates rescaled" if result["coordinates"] == "rescaled" else ""
    rows = [
        ("Test accuracy", f"{result['test_accuracy']:.2%} of {result['test_examples']:,} examples"),
        ("Test loss", "not finite" if result["test_loss"] is None else f"{result['test_loss']:.4f}"),
    ]
    print_table(f"{result['encoding']} on {result['dataset']}{size}, after {result['steps']:,} steps", ("", ""), rows)
    return 0
