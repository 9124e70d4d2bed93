"""`rpe-jax list`."""

import dataclasses
import inspect

from rpe_jax.cli.output import print_json, print_table
from rpe_jax.data import DATASETS
from rpe_jax.encodings import ENCODINGS
from rpe_jax.nn import ARCHITECTURES
from rpe_jax.tasks import TASKS
from rpe_jax.training import PRESETS


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListArguments:
    """List the names that --encoding, --architecture, --data, --preset and --task take.

    Example: rpe-jax list --json
    """

    json: bool = False
    """Print JSON instead of tables."""


def run_list(arguments: ListArguments) -> int:
    tables = {"encodings": {name: _summary(cls) for name, cls in ENCODINGS.items()}}
    for kind, table in ("architectures", ARCHITECTURES), ("datasets", DATASETS), ("presets", PRESETS):
        tables[kind] = {name: entry.description for name, entry in table.items()}
    metrics = {name: ", ".join(metric.name for metric in cls.metrics) for name, cls in TASKS.items()}
    tables["tasks"] = {name: f"{_summary(cls)} Metrics: {metrics[name]}." for name, cls in TASKS.items()}
    if arguments.json:
        print_json({kind: [{"name": n, "description": d} for n, d in table.items()] for kind, table in tables.items()})
    else:
        for kind, table in tables.items():
            print_table(kind.capitalize(), ("", ""), table.items())
    return 0


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]
