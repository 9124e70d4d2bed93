"""The names that users give to classes, columns, categories and examples, and when two of them are the same."""

import collections
import functools
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rpe_jax._errors import UsageError
from rpe_jax._text import format_list

logger = logging.getLogger("rpe_jax")
Spellings = Literal["merge", "keep"]
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:[.,]00?)?")
_ZERO_PADDED = re.compile(r"0[0-9]+")
_WORD_BREAKS = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def clean_name(name: str | bytes) -> str:
    """Return one spelling of a name, whichever system stored it. Bytes that are no text are spelt out."""
    if isinstance(name, str):
        name = name.encode(errors="surrogateescape")
    return unicodedata.normalize("NFC", name.decode(errors="backslashreplace")).strip()


def natural_order(name: str) -> tuple[list[Any], str]:
    """Return a sort key under which 9 comes before 10."""
    parts: list[Any] = re.split("([0-9]{1,18})", name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def words_of(name: str) -> list[str]:
    """Return the words of a name such as `PatientID` or `t-TRAIN2`, in lower case."""
    return [word.casefold() for word in _WORD_BREAKS.split(name) if word]


@functools.lru_cache(maxsize=2**16)
def key_of(name: str) -> str:
    """Return what all spellings of a name share.

    Letter case, width, spaces, underscores and a last point do not count, and a whole number is its value. Between two
    digits, a space or an underscore does count: `1_11` is not `11_1`.

    Example:
        >>> [key_of(name) for name in ("Heart Rate", "heart_rate", "007", "7.0", "-1.0", "1_11")]
        ['heartrate', 'heartrate', '7', '7', '-1', '1_11']
    """
    if name.isascii() and name.isalnum() and not name.isdigit():
        return name.lower()
    text = unicodedata.normalize("NFKC", name).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"[\s_]+", "_", text)
    text = re.sub(r"(?<!\d)_|_(?!\d)", "", text)
    if text[-2:-1].isalnum():
        text = text.removesuffix(".")
    sign = "-" if text.startswith("-") else ""
    number = _WHOLE_NUMBER.fullmatch(text.removeprefix(sign)) if len(text) < 100 else None
    if number is None:
        return text
    return sign + number[1]


def find_names(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """Return each name's index among the known ones, or -1. Another spelling will do, if only one name has it."""
    exact = {name: index for index, name in enumerate(known)}
    by_key: dict[str, int] = {}
    if not exact.keys() >= set(names):
        for index, key in enumerate(map(key_of, known)):
            by_key[key] = -1 if key in by_key else index
    return [exact[name] if name in exact else by_key.get(key_of(name), -1) for name in names]


def merge_spellings(counts: Mapping[str, int], kind: str, spellings: Spellings | None) -> dict[str, str]:
    """Map each name to its commonest spelling, given how often each occurs. A code such as `01` is not `1`.

    Raises:
        UsageError: if `spellings` is None, for a symbol whose letter case may be its meaning, as in `CO` or `AaBb`.
    """
    merged = {name: name for name in counts}
    if spellings == "keep":
        return merged
    by_key = collections.defaultdict(list)
    for name in counts:
        if name and not _ZERO_PADDED.fullmatch(name):
            by_key[key_of(name)].append(name)
    remarks = []
    for twins in by_key.values():
        if len(twins) == 1:
            continue
        twins.sort(key=lambda name: (-counts[name], len(name), name))
        listing = " and ".join(map(repr, twins))
        if spellings is None and _case_may_count(twins):
            raise UsageError(f"The {kind} {listing} may be one or several. Add --spellings merge or --spellings keep.")
        merged |= dict.fromkeys(twins, twins[0])
        remarks.append(listing)
    if remarks:
        logger.info(
            "These %s count as one: %s. --spellings keep tells them apart.", kind, format_list(remarks, 3, "; ")
        )
    return merged


def _case_may_count(twins: list[str]) -> bool:
    """Tell whether spellings may be symbols: of one or two letters, or short and with capitals inside."""
    key = key_of(twins[0])
    if not key.isalpha() or len(key) > 6 or key == "no":
        return False
    return len(key) <= 2 or not all(name.islower() or name.isupper() or name.istitle() for name in twins)
