"""Writes docs/api.md from the public names and their docstrings: `python -m tests.api_reference`."""

import dataclasses
import functools
import importlib
import inspect
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/api.md"
PACKAGES = (
    "",
    ".functional",
    ".encodings",
    ".testing",
    ".nn",
    ".pretrained",
    ".data",
    ".training",
    ".diagnostics",
    ".study",
)
# What the model's own parts call on each other.
INTERNAL = {"accept", "apply", "encoding_dims", "encoding_in", "logits", "mix", "with_basis"}
INTERNAL |= {"blocks", "constrained", "takes_padding", "unconstrainable"}
INTERNAL |= {"attention_logits", "head_spec", "place", "stem_spec"}
# What the engine asks of data.
INTERNAL |= {"examples", "kind", "lengths", "make_task"}
LEAD = """# API reference

Every public name, with its arguments and the start of its docstring; `help(name)` has the rest. These names, the
commands' flags and the stored formats stay supported. Anything else may change.
"""
# The names that docs/architecture.md extends the code with.
EXTENSION_POINTS = (
    "nn.layers.Dense",
    "nn.mixer.TokenMixer",
    "nn.token_mixers.TOKEN_MIXERS",
    "tasks.TASKS",
    "tasks.Regression",
    "data.readers.reader.Reader",
    "data.formats.FORMATS",
    "data.arrays.named.NamedArrays",
)


def arguments(value):
    """None are given for a constructor that is another library's, and may change with it."""
    if inspect.isclass(value) and not (dataclasses.is_dataclass(value) or issubclass(value, tuple)):
        value = value.__init__
        if not getattr(value, "__module__", "").startswith("rpe_jax"):
            return ""
    parameters = inspect.signature(value).parameters
    bare = [
        each.replace(annotation=each.empty) for name, each in parameters.items() if name != "self" and name[0] != "_"
    ]
    return str(inspect.Signature(bare)).replace("<factory>", "...")


def entry(name, value, indent=""):
    if isinstance(value, dict):
        return f"- `{name}`: {', '.join(value)}."
    plain = isinstance(value, property | functools.cached_property) or (
        inspect.isclass(value) and issubclass(value, Exception)
    )
    summary = (inspect.getdoc(value) or "").partition("\n\n")[0].replace("\n", " ")
    text = f"- `{name}{'' if plain else arguments(value)}`: {summary}"
    return textwrap.fill(text, 120, initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False)


def members(cls):
    """Its own documented methods and properties."""
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in vars(cls).keys() - INTERNAL - fields if not issubclass(cls, tuple) else ():
        value = getattr(cls, name, None)
        routine = inspect.isroutine(value) or isinstance(value, property | functools.cached_property)
        if routine and (name == "__call__" or not name.startswith("_")) and value.__doc__:
            yield name, value


def page():
    lines, seen = [LEAD], set()
    for package in PACKAGES:
        module = importlib.import_module(f"rpe_jax{package}")
        values = {name: getattr(module, name) for name in module.__all__}
        lines.append(f"## {module.__name__}\n")
        if again := [f"`{name}`" for name, value in values.items() if (name, id(value)) in seen]:
            lines.append(textwrap.fill(f"As above: {', '.join(again)}.", 120) + "\n")
        for name, value in sorted(values.items(), key=lambda item: item[0].lower()):
            if (name, id(value)) in seen:
                continue
            seen.add((name, id(value)))
            if getattr(value, "__name__", name) != name:
                lines.append(f"- `{name}`: Another name for `{value.__name__}`.")
                continue
            lines.append(entry(name, value))
            lines += (
                [entry(f".{n}", each, "  ") for n, each in sorted(members(value))] if inspect.isclass(value) else []
            )
        lines.append("")
    lines.append("## For extending the code\n\n[architecture.md](architecture.md#extending) has an example of each.\n")
    for path in EXTENSION_POINTS:
        module, _, name = f"rpe_jax.{path}".rpartition(".")
        value = getattr(importlib.import_module(module), name)
        if isinstance(value, tuple):
            value = dict.fromkeys(each.__name__ for each in value)
        lines.append(entry(f"{module}.{name}", value))
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
