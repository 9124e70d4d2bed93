"""Which class each value or colour of a mask stands for."""

import csv
import dataclasses
import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import clean_name, key_of
from rpe_jax._text import format_list
from rpe_jax.data.lazy import LazyRows
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.files import read_text, split_lines
from rpe_jax.data.schema import ImageSchema
from rpe_jax.tasks import MISSING, RawLabels

logger = logging.getLogger("rpe_jax")
# The class of each code, or None if it is ignored. A code is a pixel's value, its grey level, or COLOUR + 0xRRGGBB.
Legend = dict[int, str | None]
COLOUR = 2**24
_WHITE = 255
_HEADINGS = ("name", "names", "class", "classes", "classname", "label", "labels")


class Masks(NamedTuple):
    """Masks as codes, of which a negative one is missing.

    Attributes:
        firsts: for each code that is not negative, the first mask that has it, as messages call that.
    """

    codes: LazyRows
    firsts: dict[int, str]


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def colour_of(code: int) -> bytes:
    return (code - COLOUR).to_bytes(3) if code >= COLOUR else bytes([code] * 3)


def has_colours(codes: Iterable[int]) -> bool:
    return max(codes, default=0) >= COLOUR


def _spelt(code: int, *, as_colour: bool) -> str:
    if code >= COLOUR or (as_colour and code <= _WHITE):
        return "#" + colour_of(code).hex()
    return str(code)


def class_names(legend: Legend) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in legend.values() if name is not None))


def read_class_list(path: Path, encoding: str | None) -> Legend:
    """Read a line for each class: its name, and perhaps its value, its `red, green, blue` or its `#rrggbb`."""
    text = read_text(path, encoding)
    lines = csv.reader(split_lines(text), delimiter=max(",;\t", key=text.count), skipinitialspace=True)
    rows = [_named_numbers(cells) for cells in lines if "".join(cells).strip()]
    if rows and not rows[0][1] and (rows[-1][1] or key_of(rows[0][0]) in _HEADINGS):
        heading, _ = rows.pop(0)
        channels = "".join(word[0] for word in re.findall(r"\b(?:[rgb]|red|green|blue)\b", heading.lower()))
        if len(channels) == 3 and channels != "rgb":
            raise UsageError(f"The columns of {path} are {heading}. Put the colours in the order red, green, blue.")
    legend: Legend = {}
    for index, (name, numbers) in enumerate(rows):
        is_colour = len(numbers) == 3 and max(numbers) <= _WHITE
        if not name or len(numbers) != len(rows[0][1]) or (len(numbers) > 1 and not is_colour):
            raise UsageError(
                f"Class {index + 1} of {path} is not clear. Give each a line with its name alone, or each its name and "
                "its value, or each its name and its colour, as in road,128,64,128 or road,#804080."
            )
        code = index
        if numbers:
            code = int(colour_codes(np.array(numbers))) if is_colour else numbers[0]
        if legend.setdefault(code, name) != name:
            raise UsageError(f"{path} gives {legend[code]!r} and {name!r} the same value or colour.")
    if not legend:
        raise UsageError(f"{path} lists no classes. Fill it, or remove it.")
    return legend


def _named_numbers(cells: list[str]) -> tuple[str, list[int]]:
    words = []
    numbers = []
    if len(cells) == 1 and (numbered := re.fullmatch(r"\s*([0-9]+)[:.)]?\s+(.+)", cells[0])):
        cells = list(numbered.groups())
    for cell in filter(None, map(clean_name, cells)):
        if re.fullmatch("#[0-9a-fA-F]{6}", cell):
            numbers += bytes.fromhex(cell[1:])
        elif re.fullmatch(r"[0-9]{1,7}(\.0*)?", cell):
            numbers.append(int(float(cell)))
        else:
            words.append(cell)
    return ", ".join(words), numbers


def with_legend(schema: ImageSchema, masks: Masks, listed: Legend | None, place: str) -> ImageSchema:
    """Return the schema with the legend of these masks. `listed` has the classes that the data names, if it does."""
    ignored = schema.options.ignore_class or ()
    legend = _legend(masks.firsts, listed, ignored, place)
    if legend.keys() == {0, 1, _WHITE} and legend[_WHITE] is None and str(_WHITE) not in ignored:
        codes = masks.codes
        ones, whites = np.array([[np.sum(codes[row] == code) for code in (1, _WHITE)] for row in range(len(codes))]).T
        if whites.any() and (not (ones * whites).any() or 100 * ones.sum() < whites.sum()):
            raise UsageError(
                f"The masks of {place} seem to mark one class with 1 in some places and with 255 in others. Use one "
                "value for it or, if 255 means no class, add --ignore-class 255."
            )
    return dataclasses.replace(schema, legend=tuple(legend.items()))


def _legend(found: Collection[int], listed: Legend | None, ignored: tuple[str, ...], place: str) -> Legend:
    by_colour = has_colours(listed or found)
    if listed is None:
        if by_colour and any(0 < code < 8 for code in found):
            raise UsageError(f"Some masks of {place} hold colours, and others indices. Save all in one way.")
        legend: Legend = {code: _spelt(code, as_colour=by_colour) for code in sorted(found)}
    elif listed.keys() == {0, 1} and set(found) == {0, _WHITE}:
        legend = {0: listed[0], _WHITE: listed[1]}
    else:
        legend = dict(listed)
    may_be_void = not by_colour and "none" not in ignored
    if may_be_void and (_WHITE not in legend or (listed is None and _white_is_void(found, ignored, place))):
        legend[_WHITE] = None
        if _WHITE in found:
            logger.info("Pixels of the value 255 have no class. If they have one, add --ignore-class none.")
    for word in ignored:
        codes = [code for code in {*legend, *found} if _is_called(word, code, legend.get(code))]
        if not codes and word != "none":
            names = format_list(class_names(legend), 20)
            raise UsageError(f"--ignore-class {word} is no class, value or colour of {place}, which has {names}.")
        legend |= dict.fromkeys(codes)
    return legend


def _is_called(word: str, code: int, name: str | None) -> bool:
    names = [_spelt(code, as_colour=False), _spelt(code, as_colour=True), name or ""]
    return key_of(word) in map(key_of, names)


def require_few_codes(found: Collection[int], masks: str) -> None:
    if len(found) > limits.CATEGORIES:
        raise UsageError(f"{masks} have over {limits.CATEGORIES:,} different values or colours. Give each class one.")


def _white_is_void(found: Collection[int], ignored: tuple[str, ...], place: str) -> bool:
    """255 marks pixels without a class among indices, as in Pascal VOC. Among grey levels it is a class."""
    others = sorted(set(found) - {_WHITE})
    if len(others) < 2 or np.ptp(np.diff([*others, _WHITE])) <= 1:
        return False
    if others[-1] < max(64, 4 * len(others)) or str(_WHITE) in ignored:
        return True
    raise UsageError(
        f"The masks of {place} have the values {format_list([*others, _WHITE], 20)}, which leaves open whether 255 is "
        "a class. Add --ignore-class 255, or --ignore-class none."
    )


def mask_labels(masks: Masks, schema: ImageSchema, listed: Legend | None, place: str) -> RawLabels:
    """Return each pixel's class in the smallest type, by the run's legend unless this data lists other classes."""
    legend = dict(schema.legend)
    if listed is not None and class_names(listed) != class_names(legend):
        ignored = schema.options.ignore_class or ()
        own = {*listed, *masks.firsts}
        present = [word for word in ignored if word == "none" or any(_is_called(word, n, listed.get(n)) for n in own)]
        legend = _legend(masks.firsts, listed, tuple(present), place)
    for code, mask in masks.firsts.items():
        if code not in legend:
            by_colour = has_colours([code, *legend])
            known = [f"{_spelt(n, as_colour=has_colours(legend))} is {name!r}" for n, name in legend.items() if name]
            raise UsageError(
                f"{mask} has the {'colour' if by_colour else 'value'} {_spelt(code, as_colour=by_colour)}, which names "
                f"no class: {format_list(known, 20)}. List it among the classes, or leave it out with --ignore-class. "
                "If resizing has blurred the mask's edges, resize it by nearest neighbour."
            )

    names = class_names(legend)
    index_of = {name: index for index, name in enumerate(names)}
    codes = np.array(sorted(legend))
    indices = np.array([index_of.get(legend[code] or "", MISSING) for code in codes.tolist()])
    labels = np.empty(masks.codes.shape, np.min_scalar_type(-max(1, len(names))))
    for row in range(len(labels)):
        mask = masks.codes[row]
        labels[row] = np.where(mask < 0, MISSING, indices[np.searchsorted(codes, mask)])
    return RawLabels({place: labels}, names)
