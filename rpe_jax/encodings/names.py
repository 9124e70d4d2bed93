"""The table of encoding names, and the way from a spec to an encoding."""

import dataclasses
from typing import Any

from rpe_jax._errors import UsageError, unknown_name
from rpe_jax.encodings.cayley import Cayley, SparseCayley
from rpe_jax.encodings.interface import Encoding, NoEncoding
from rpe_jax.encodings.reflection import Reflection
from rpe_jax.encodings.rope import RoPE, RoPEMixed
from rpe_jax.encodings.rotary import Rotary
from rpe_jax.encodings.spec import Part, parse_options, parse_spec

ENCODINGS: dict[str, type[Encoding]] = {
    cls._name: cls
    for cls in (
        NoEncoding,
        RoPE,
        RoPEMixed,
        Cayley,
        SparseCayley,
        Reflection,
    )
}


def encoding_names() -> tuple[str, ...]:
    """The names of the built-in encodings."""
    return tuple(ENCODINGS)


def encoding(spec: str | Encoding) -> Encoding:
    """Make an encoding from its spec. An `Encoding` is returned as it is.

    Example:
        >>> str(encoding("sparse-cayley(fraction=0.5)"))
        'sparse-cayley(fraction=0.5)'
    """
    return resolve_encoding(spec, "")


def resolve_encoding(spec: str | Encoding, rotary_defaults: str) -> Encoding:
    """As `encoding`, and rotary parts also get each of `rotary_defaults` that they can use and do not set."""
    if isinstance(spec, Encoding):
        return spec
    if not isinstance(spec, str):
        raise UsageError(f"An encoding is a spec such as 'cayley', or an Encoding instance, got {spec!r}.")
    defaults = parse_options(rotary_defaults)
    _build(Part("sparse-cayley", defaults), {})  # it has every shared option, so this finds a bad one
    parts = [_build(part, defaults) for part in parse_spec(spec)]
    if len(parts) > 1:
        raise UsageError("Name one encoding.")
    return parts[0]


def build_named(name: str, options: dict[str, Any]) -> Encoding:
    """Make one encoding from its name and options."""
    return _build(Part(name, options), {})


def _build(part: Part, rotary_defaults: dict[str, Any]) -> Encoding:
    if part.name not in ENCODINGS:
        raise unknown_name("encoding", part.name, ENCODINGS)
    cls = ENCODINGS[part.name]
    fields = [field.name for field in dataclasses.fields(cls)]
    for option in part.options:
        if not fields:
            raise UsageError(f"{part.name} has no options, got {option!r}.")
        if option not in fields:
            raise unknown_name(f"{part.name} option", option, fields)
    built = cls(**part.options)
    for option, value in rotary_defaults.items() if isinstance(built, Rotary) else ():
        if option in fields and option not in part.options:
            try:
                built = dataclasses.replace(built, **{option: value})
            except UsageError:
                continue  # it cannot take effect here, as a scope cannot without a basis
    return built
