"""Sizes of images, as users write them."""

import numbers
import re

from rpe_jax._errors import UsageError


def parse_resolution(size: object) -> tuple[int, int]:
    """Read `48x64` or (48, 64) as height and width, and `48` or 48 as a square."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else size
    text = str(text) if isinstance(text, str | numbers.Integral) else ""
    found = re.fullmatch(r"\s*([1-9][0-9]{0,3})\s*(?:[xX\u00d7]\s*([1-9][0-9]{0,3})\s*)?", text)
    if found is None:
        raise UsageError(f"A resolution is HEIGHTxWIDTH in pixels, from 1 to 9999, such as 48x64; got {size!r}.")
    return int(found[1]), int(found[2] or found[1])
