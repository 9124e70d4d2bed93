"""Fine-tune DINOv2-small on part of CIFAR-10, with and without Cayley-STRING. It takes `rpe-jax compare`'s flags."""

import dataclasses
import sys

from rpe_jax._errors import require_at_least
from rpe_jax.cli import study as command
from rpe_jax.cli.entry import run_command
from rpe_jax.diagnostics.changes import subset
from rpe_jax.study import compare
from rpe_jax.training.run.experiment import load_for


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(command.CompareArguments):
    """Fine-tune a pretrained model on part of a data set, with and without an added encoding."""

    examples: tuple[int, int, int] = (3000, 200, 2000)
    """How many of the train, validation and test examples to use. Each class keeps its share."""


def run(arguments: Arguments) -> int:
    require_at_least(1, examples=min(arguments.examples))
    config = command.study_config(arguments)
    data = load_for(config, config.data)
    parts = {
        role: subset(split, n) for (role, split), n in zip(data._splits().items(), arguments.examples, strict=True)
    }
    part = dataclasses.replace(
        data, name=f"part of {data.name}", reading=dataclasses.replace(data.reading, source=None), **parts
    )
    report = compare(dataclasses.replace(config, data=None, data_dir=None), dataset=part)
    command.show_report(report, "json" if arguments.json else "table")
    return 0


if __name__ == "__main__":
    model = {"pretrained": "facebook/dinov2-small", "resolution": "112", "encodings": ("learned", "cayley")}
    sys.exit(
        run_command("python -m experiments.fine_tuning", Arguments, run, data="cifar10", epochs=1, seeds=1, **model)
    )
