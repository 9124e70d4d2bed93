"""The text form of encodings, such as `sinusoidal+sparse-cayley(fraction=0.1)`. It is parsed, never evaluated.

spec    = part ("+" part)*
part    = name ["(" [option ("," option)*] ")"]
option  = word "=" value
value   = number | true | false | none | word | "quoted text" | "(" [value ("," value)*] ")"
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from rpe_jax._errors import UsageError

_NAME = re.compile(r"[^\W\d][\w.-]*(:[^\W\d][\w.]*)?")
_WORD = re.compile(r"[^\W\d][\w-]*")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_QUOTED = re.compile(r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')
_CONSTANTS = {"true": True, "false": False, "none": None}
_LONGEST = 10_000
_DEEPEST = 8


class Part(NamedTuple):
    """One name in a spec, with its options."""

    name: str
    options: dict[str, Any]


def parse_spec(text: str, kind: str = "encoding") -> list[Part]:
    """Split a spec into its parts. An error shows the place at which the text stops making sense."""
    parser = _Parser(text, kind)
    parts = [parser.part()]
    while parser.skip("+"):
        parts.append(parser.part())
    hint = " (to name several, put spaces between them)" if parser.text.startswith(",", parser.at) else ""
    parser.finish(f"'+' or the end{hint}")
    return parts


def parse_options(text: str) -> dict[str, Any]:
    """Read options as they stand between a part's brackets: `learned=true,base=100`."""
    parser = _Parser(text)
    options: dict[str, Any] = {}
    while text.strip() and (not options or parser.skip(",")):
        parser.option(options)
    parser.finish("',' or the end")
    return options


def format_part(name: str, options: dict[str, Any]) -> str:
    """The inverse of parsing one part."""
    inside = ",".join(f"{key}={_format_value(value)}" for key, value in options.items())
    return f"{name}({inside})" if inside else name


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_format_value, value))})"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return value if _WORD.fullmatch(value) and value.lower() not in _CONSTANTS else json.dumps(value)
    return repr(value)


class _Parser:
    def __init__(self, text: str, kind: str = "encoding") -> None:
        if len(text) > _LONGEST:
            raise UsageError(f"A spec may have at most {_LONGEST:,} characters, got {len(text):,}.")
        self.text, self.at, self.kind = text, 0, kind

    def part(self) -> Part:
        part = Part(
            self.match(_NAME) or self.fail(f"the name of {'an' if self.kind == 'encoding' else 'a'} {self.kind}"), {}
        )
        if self.skip("("):
            self.bracketed(lambda: self.option(part.options))
        return part

    def option(self, options: dict[str, Any]) -> None:
        key = self.match(_WORD) or self.fail("an option, written as name=value")
        if key in options:
            self.at -= len(key)
            self.fail(f"each option once, but {key} is repeated")
        if not self.skip("="):
            self.fail(f"'=' and a value for {key}")
        options[key] = self.value(depth=0)

    def value(self, depth: int) -> Any:
        if depth < _DEEPEST and self.skip("("):
            return tuple(self.bracketed(lambda: self.value(depth + 1)))
        if number := self.match(_NUMBER):
            return int(number) if number.lstrip("+-").isdigit() and len(number) < 100 else float(number)
        if quoted := self.match(_QUOTED):
            return json.loads(quoted)
        wanted = "a list in round brackets" if self.text.startswith("[", self.at) else "a value"
        word = self.match(_WORD) or self.fail(wanted)
        return _CONSTANTS.get(word.lower(), word)

    def bracketed(self, read: Callable[[], Any]) -> list[Any]:
        items = []
        while not self.skip(")"):
            items.append(read())
            if not self.skip(",") and not self.text.startswith(")", self.at):
                self.fail("',' or ')'")
        return items

    def match(self, pattern: re.Pattern[str]) -> str | None:
        self.skip_spaces()
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
            return found.group()
        return None

    def skip(self, symbol: str) -> bool:
        self.skip_spaces()
        found = self.text.startswith(symbol, self.at)
        self.at += found
        return found

    def skip_spaces(self) -> None:
        while self.text[self.at : self.at + 1].isspace():
            self.at += 1

    def finish(self, expected: str) -> None:
        self.skip_spaces()
        if self.at < len(self.text):
            self.fail(expected)

    def fail(self, expected: str) -> NoReturn:
        shown = "".join(c if c.isprintable() else " " for c in self.text)
        raise UsageError(
            f"Cannot read the {self.kind} at character {self.at + 1}: expected {expected}."
            f"\n  {shown}\n  {' ' * self.at}^"
        )
