"""The registry of encodings, and the way from a spec to a built-in encoding or to a user's `my_module:MyEncoding`."""

import contextlib
import dataclasses
import functools
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rpe_jax._errors import UsageError, unknown_name
from rpe_jax.encodings.absolute import Continuous, Learned, Multiplicative, Rotational, Sinusoidal
from rpe_jax.encodings.biases import T5, ALiBi, Distance, RelativeBias, Shaw
from rpe_jax.encodings.composition import join
from rpe_jax.encodings.interface import Encoding, NoEncoding
from rpe_jax.encodings.rotary.base import Rotary
from rpe_jax.encodings.rotary.lie import ComRoPE, LieRE
from rpe_jax.encodings.rotary.rope import GoldenGate, RoPE, RoPEMixed
from rpe_jax.encodings.rotary.scaling import SCALING_OPTIONS
from rpe_jax.encodings.rotary.string import Cayley, Circulant, Householder, Reflection, SparseCayley
from rpe_jax.encodings.spec import Part, parse_options, parse_spec

ENCODINGS: dict[str, type[Encoding]] = {
    cls._name: cls
    for cls in (
        NoEncoding,
        Learned,
        Sinusoidal,
        Multiplicative,
        Rotational,
        Continuous,
        RoPE,
        RoPEMixed,
        GoldenGate,
        Cayley,
        SparseCayley,
        Reflection,
        Householder,
        Circulant,
        ComRoPE,
        LieRE,
        ALiBi,
        Distance,
        Shaw,
        RelativeBias,
        T5,
    )
}

# Options that make one choice between them. Defaults for them apply together, or not at all.
_RELATED = (("base", "wavelengths", "speeds"), ("scaling", *SCALING_OPTIONS), ("sections", "section_order"))


def encoding_names() -> tuple[str, ...]:
    """The names of the built-in encodings."""
    return tuple(ENCODINGS)


def encoding(spec: str | Encoding) -> Encoding:
    """Make an encoding from its spec. An `Encoding` is returned as it is.

    A spec is parsed, never evaluated, but a name such as `my_module:MyEncoding` imports that module.

    Example:
        >>> str(encoding("sparse-cayley(fraction=0.5)"))
        'sparse-cayley(fraction=0.5)'
    """
    return resolve_encoding(spec, "")


def chain(*encodings: str | Encoding) -> Encoding:
    """Combine encodings or specs, as `+` does in a spec. Two rotations that may not commute are refused.

    Example:
        >>> str(chain("sinusoidal", chain("rope", "alibi")))
        'sinusoidal+rope+alibi'
    """
    return join([encoding(part) for part in encodings])


def resolve_encoding(spec: str | Encoding, rotary_defaults: str) -> Encoding:
    """As `encoding`, and rotary parts also get each of `rotary_defaults` that they can use and do not set."""
    if isinstance(spec, Encoding):
        return spec
    if not isinstance(spec, str):
        raise UsageError(f"An encoding is a spec such as 'cayley', or an Encoding instance, got {spec!r}.")
    defaults = parse_options(rotary_defaults)
    build_named("sparse-cayley", defaults)  # it has every shared option, so this finds a bad one
    return join([_with_defaults(part, defaults) for part in parse_spec(spec)])


def named_modules(spec: str) -> set[str]:
    """The `module:Class` names in a spec, which `encoding` would import. This imports nothing."""
    return {part.name for part in parse_spec(spec) if ":" in part.name}


def build_named(name: str, options: dict[str, Any]) -> Encoding:
    """Make one encoding from its name and options."""
    imported = ":" in name
    if not imported and name not in ENCODINGS:
        raise unknown_name("encoding", name, [*ENCODINGS, "my_module:MyEncoding"])
    cls = import_encoding(name) if imported else ENCODINGS[name]
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    for option in options:
        if not fields:
            hint = " Options are the fields of a class marked @dataclasses.dataclass(frozen=True)." if imported else ""
            raise UsageError(f"{name} has no options, got {option!r}.{hint}")
        if option not in fields:
            raise unknown_name(f"{name} option", option, fields)
    for option, field in fields.items():
        if option not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{name} needs a value for {option}. Write {name}({option}=...).")
    built = cls(**options)
    if imported:
        object.__setattr__(built, "_name", name)
    return built


def _with_defaults(part: Part, defaults: dict[str, Any]) -> Encoding:
    built = build_named(*part)
    if not isinstance(built, Rotary):
        return built
    fields = {field.name for field in dataclasses.fields(built)}
    options = part.options
    for group in dict.fromkeys(next((g for g in _RELATED if option in g), (option,)) for option in defaults):
        added = {key: defaults[key] for key in fields & set(group) & set(defaults)}
        if part.options.keys().isdisjoint(group):
            with contextlib.suppress(UsageError):  # it cannot take effect here, as a scope cannot without a basis
                built = build_named(part.name, options | added)
                options = options | added
    return built


def import_encoding(name: str) -> type[Encoding]:
    """Import the class, from `sys.path` or else from the current folder. This runs the module's code."""
    module_name, _, path = name.partition(":")
    module = _import(module_name)
    try:
        found = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        defined = [
            key for key, value in vars(module).items() if _is_encoding(value) and value.__module__ == module_name
        ]
        raise UsageError(
            f"The module {module_name} ({getattr(module, '__file__', None) or 'no file'}) has no {path!r}. "
            f"Encodings that it defines: {', '.join(defined) or 'none'}."
        ) from None
    if not _is_encoding(found):
        raise UsageError(f"{name} is not an encoding. Name a class that inherits from rpe_jax.Encoding.")
    return found  # pyright: ignore[reportReturnType]


def _is_encoding(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Encoding)


def _import(name: str) -> ModuleType:
    folder = str(Path.cwd())
    added = folder not in sys.path
    if added:
        sys.path.append(folder)  # last, so that a stray file cannot stand in for an installed package
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = " Leave out the '.py'." if name.endswith(".py") else ""
            raise UsageError(f"There is no module {name!r} on Python's path or in {folder}.{hint}") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise UsageError(f"Importing {name} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)
