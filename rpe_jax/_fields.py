"""Checks a frozen dataclass's values against its annotations, for options that arrive as text or JSON."""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from typing import Any, Literal

from rpe_jax._errors import UsageError

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    type(None): "none",
}


class _Mismatch(Exception):
    pass


def normalise_fields(instance: Any) -> None:
    """Refuse values of the wrong type, and store the rest in one form, so that equal options compare equal."""
    for name, annotation in _annotations(type(instance)).items():
        object.__setattr__(instance, name, checked_value(name, getattr(instance, name), annotation))


def checked_value(name: str, value: Any, annotation: Any) -> Any:
    """One value in the form that its annotation asks for."""
    if annotation in (int, int | None) and isinstance(value, int) and abs(value) >= 2**63:
        raise UsageError(f"{name} is too large: it must fit in 64 bits.")
    try:
        return _convert(value, annotation)
    except _Mismatch:
        raise UsageError(f"{name} must be {_describe(annotation)}, got {value!r}.") from None


def require_positive(instance: Any, *names: str) -> None:
    """Refuse a named field that is zero or negative. None passes."""
    for name in names:
        if (value := getattr(instance, name)) is not None and value <= 0:
            raise UsageError(f"{name} must be above 0, got {value}.")


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _convert(value, option)
            except _Mismatch:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, tuple | list):
            kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
            if len(kinds) == len(value):
                return tuple(map(_convert, value, kinds))
    elif annotation in (int, float):
        kind = numbers.Integral if annotation is int else numbers.Real
        if isinstance(value, kind) and not isinstance(value, bool) and abs(value) < math.inf:  # pyright: ignore
            try:
                return annotation(typing.cast(Any, value))
            except OverflowError:
                pass
    elif annotation is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif annotation not in _WORDS or isinstance(value, annotation):
        return value
    raise _Mismatch


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return ", or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        count = "" if arguments[-1] is ... else f"{len(arguments)} "
        return f"a bracketed list of {count}values, each {_describe(arguments[0])}"
    return _WORDS.get(annotation, str(annotation))
