"""`rpe-jax predict`."""

import dataclasses
from typing import Literal

import tyro

from rpe_jax._errors import UsageError
from rpe_jax._text import csv_text
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.cli.runtime import prepare_jax
from rpe_jax.training import predict


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Label new files with a stored run's own preprocessing and class names."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    files: tyro.conf.Positional[tuple[str, ...]]
    """Pictures, folders of pictures, and .npz, .npy or CSV files."""
    skip_unreadable: bool = False
    """Leave out the pictures that cannot be read, with a warning, instead of stopping."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where a CSV's numbers leave it open. Default: the training file's."""
    date_order: Literal["day-first", "month-first"] | None = None
    """The order in dates such as 01/02/2024, where a CSV leaves it open. Default: the training file's."""
    text_encoding: str | None = None
    """The encoding of a CSV that is not Unicode. Default: as in training."""
    encoding: str | None = None
    """For a run with your own module:Class encoding, its name again: a run's files never cause an import."""
    devices: int | None = None
    """Split each batch over this many devices."""
    csv: bool = False
    """Print CSV instead of a table."""
    json: bool = False
    """Print a list, in the order of the input, instead of a table."""


def run(arguments: Arguments) -> int:
    if arguments.csv and arguments.json:
        raise UsageError("Choose one of --csv and --json.")
    prepare_jax()
    options = ("skip_unreadable", "decimal", "date_order", "text_encoding", "encoding", "devices")
    rows = predict(arguments.run, arguments.files, **{name: getattr(arguments, name) for name in options})
    keys = [key for key in ("file", "example", "label", "probability") if any(key in row for row in rows)]
    if arguments.json:
        print_json(rows)
    elif arguments.csv:
        print(csv_text([{key: row.get(key, "") for key in keys} for row in rows]), end="")
    else:
        cells = [[*(row.get(key, "") for key in keys[:-1]), f"{row['probability']:.1%}"] for row in rows]
        print_table(f"Labelled by {arguments.run}", [key.capitalize() for key in keys], cells)
    return 0
