"""The `rpe-jax` command. A subcommand such as `train` is a dataclass `TrainArguments` and a function `run_train`."""

import importlib
import sys
from collections.abc import Sequence

import rpe_jax
from rpe_jax._errors import unknown_name
from rpe_jax.cli.entry import prepare_process, run_command

__all__ = ["main"]

# name: (module, what it does). A module is imported only when its command is called.
COMMANDS = {
    "train": ("train", "Train one model, or resume its run"),
    "evaluate": ("stored", "Score a stored run on the test split"),
    "predict": ("stored", "Label new files with a stored run"),
    "generate": ("stored", "Continue a text with a stored language model"),
    "compare": ("study", "Train encodings and architectures over seeds, and test the differences"),
    "report": ("study", "Make a study's tables and page from its run folders"),
    "probe": ("stored", "Show what a stored run does with position"),
    "export": ("stored", "Write a stored run as one file that needs only JAX"),
    "check": ("check", "Test an encoding against the laws that it claims"),
    "list": ("listing", "List encodings, architectures, data sets and presets"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    if argv is None:
        prepare_process()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["--version"]:
        print(f"rpe-jax {rpe_jax.__version__}")
        return 0
    if not words or words[0] in ("-h", "--help"):
        lines = "\n".join(f"  {name:<10}{purpose}" for name, (_, purpose) in COMMANDS.items())
        text = f"usage: rpe-jax COMMAND [OPTIONS]\n\n{lines}\n\n`rpe-jax COMMAND --help` lists a command's options."
        print(text, file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    if words[0] not in COMMANDS:
        print(f"error: {unknown_name('command', words[0], COMMANDS)}", file=sys.stderr)
        return 2
    name = words[0]
    module = importlib.import_module(f"{__name__}.{COMMANDS[name][0]}")
    arguments = getattr(module, f"{name.title()}Arguments")
    return run_command(f"rpe-jax {name}", arguments, getattr(module, f"run_{name}"), words[1:])
