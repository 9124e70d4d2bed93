"""One image file, as the bytes that a viewer would show, or with all of its 16 bits."""

import contextlib
import enum
import math
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from rpe_jax._sizes import covering
from rpe_jax.data.readers import limits

ImageFile = str | IO[bytes]

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
# A file with one of these endings is meant as an image, so it is an error if it cannot be read.
_READ = "png apng jpg jpeg jpe jfif mpo webp bmp dib tif tiff gif ppm pgm pbm pnm avif"
_NOT_READ = "heic heif jxl jp2 svg psd eps tga ico exr dcm dng cr2 cr3 nef arw"
ENDINGS = frozenset(f"{_READ} {_NOT_READ}".split())
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis")
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")  # Pillow's raw modes, of which it keeps the high bytes
_DEEP_WHITE = 65535


class Unreadable(Exception):
    """Says why, without the file's name."""


class Trait(enum.IntFlag):
    COLOUR = 2
    FRAMES = 4  # it has several, of which the first was read
    DIM = 8  # it is deep, and uses under a quarter of its range
    DEEP = 16  # it has 16 bits or floats, and nothing in it is transparent


class Shape(NamedTuple):
    """The size that images get, with `Schema`'s `kernel` and `crop`, and the type of their pixels."""

    size: tuple[int, ...]
    kernel: str
    crop: float | None
    dtype: type = np.uint8


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without Pillow's warnings about large images and odd metadata. It holds for all threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextlib.contextmanager
def opened(source: ImageFile) -> Iterator[Image.Image]:
    too_large = f"it has more than the limit of {limits.PIXELS:,} pixels"
    Image.init()
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and then scrambles one that is stored turned.
        with (
            open(source, "rb") if isinstance(source, str) else contextlib.nullcontext(source) as file,  # noqa: PTH123
            Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image,
        ):
            if image.width * image.height > limits.PIXELS:
                raise Unreadable(too_large)
            yield image
    except (MemoryError, Unreadable):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except Image.UnidentifiedImageError:
        unknown = "it is empty, damaged, or not a PNG, JPEG, WebP, BMP, TIFF, GIF, PPM or AVIF image"
        raise Unreadable(_other_format(source) or unknown) from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        reason = getattr(error, "strerror", None) or _other_format(source) or f"it is damaged ({error})"
        raise Unreadable(reason) from None


def _other_format(source: ImageFile) -> str | None:
    """Name the format of a file that is not damaged, but of a kind that is not read."""
    if not isinstance(source, str):
        return None
    ending = source.rpartition(".")[2].strip().lower()
    with contextlib.suppress(OSError), Path(source).open("rb") as file:
        if file.read(12).endswith(_HEIC_BRANDS):  # phones also save these under the ending .jpg
            ending = "heic"
    if ending not in _NOT_READ.split():
        return None
    return f"it is in the format {ending.upper()}, which is not read; convert it to JPEG or PNG"


def exif_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(source: ImageFile) -> tuple[int, int] | None:
    """The height and width, or None if it is not an image."""
    with contextlib.suppress(Unreadable), opened(source) as image:
        turned = image.format != "TIFF" and exif_orientation(image) in (5, 6, 7, 8)
        return image.size if turned else (image.height, image.width)  # a TIFF's size is upright already
    return None


def decode(source: ImageFile, shape: Shape) -> tuple[np.ndarray, int]:
    """The upright RGB pixels at this size, and their traits."""
    if shape.dtype == np.uint16:
        return _decode_deep(source, shape)
    with opened(source) as image:
        traits = _frames_trait(image)
        deep_colour = deep_colour_mode(image) is not None
        side = math.ceil(4 * max(shape.size) / (shape.crop or 1))
        image.draft(None, (side, side))  # a large JPEG decodes faster at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image, dim = _as_bytes(image)
            traits |= Trait.DEEP.value | dim
        elif deep_colour:
            high_bytes = np.asarray(image)
            if (high_bytes[..., 3:] == 255).all():
                traits |= Trait.DEEP.value
            if high_bytes[..., :3].max() < 64:
                traits |= Trait.DIM.value
        if image.has_transparency_data:
            image = _flattened(image.convert("RGBA"))
        pixels = np.asarray(resize(image.convert("RGB"), shape))
    # Lossy formats leave a grey image's channels a little apart.
    if np.abs(pixels[..., 1:].astype(np.int16) - pixels[..., :2]).max() > 3:
        traits |= Trait.COLOUR.value
    return pixels, traits


def _decode_deep(source: ImageFile, shape: Shape) -> tuple[np.ndarray, int]:
    with opened(source) as image:
        traits = Trait.DEEP.value | _frames_trait(image)
        raw_mode = deep_colour_mode(image)
        if image.mode.startswith(("I", "F")):
            values, white = _deep_grey(ImageOps.exif_transpose(image))
            values = values[..., None].astype(np.float32) * (_DEEP_WHITE / white)
        elif raw_mode is not None:
            values = _deep_colour(source, raw_mode)
        else:
            raise Unreadable("it has 8 bits a channel, and the run was trained on images of 16")
    channels = [np.asarray(resize(Image.fromarray(values[..., index]), shape)) for index in range(values.shape[-1])]
    pixels = np.rint(np.dstack(channels)).clip(0, _DEEP_WHITE).astype(np.uint16)
    if np.ptp(pixels, axis=-1).any():
        traits |= Trait.COLOUR.value
    return np.broadcast_to(pixels, (*shape.size, 3)), traits


def _frames_trait(image: Image.Image) -> int:
    """A phone's JPEG may hold a preview as a second frame, and a TIFF smaller copies as further pages."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return 0
    width = image.width
    image.seek(1)
    is_preview = 2 * image.width <= width + 1
    image.seek(0)
    return 0 if is_preview else Trait.FRAMES.value


def deep_colour_mode(image: Image.Image) -> str | None:
    """Return the raw mode of an image with several channels of 16 bits, before it is loaded."""
    for codec, _, _, arguments in getattr(image, "tile", None) or ():
        if codec == "ppm" and arguments == ("RGB", _DEEP_WHITE):
            return "RGB;16B"
        if found := _DEEP_COLOUR.search(str(arguments)):
            return found[0].replace("N", sys.byteorder[0].upper())
    return None


def _deep_colour(source: ImageFile, raw_mode: str) -> np.ndarray:
    """Return all 16 bits of the colours. Told the opposite byte order, Pillow keeps the low bytes."""
    if raw_mode.startswith("LA"):
        high, low, _, _ = np.dsplit(_read_as(source, "RGBA"), 4)
        return 256 * high + low
    high = _read_as(source, raw_mode)
    low = _read_as(source, raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B"))
    return (256 * high + low)[..., :3]


def _read_as(source: ImageFile, raw_mode: str) -> np.ndarray:
    """Return the upright pixels that an image's bytes give in this raw mode, as floats."""
    with opened(source) as image:
        tiles: Any = image.tile  # pyright: ignore[reportAttributeAccessIssue]
        for index, (codec, box, offset, arguments) in enumerate(tiles):
            if codec == "ppm":
                tile = ("raw", box, offset, raw_mode)
            elif isinstance(arguments, str):
                tile = (codec, box, offset, raw_mode)
            else:
                tile = (codec, box, offset, (raw_mode, *arguments[1:]))
            tiles[index] = getattr(tiles[index], "_make", tuple)(tile)  # a named tuple since Pillow 11
        return np.asarray(ImageOps.exif_transpose(image), np.float32)


def upright(source: ImageFile, mode: str) -> Image.Image:
    """Return the whole image, converted as Pillow converts it, which drops any transparency."""
    with opened(source) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image, _ = _as_bytes(image)
        return image.convert(mode)


def resize(image: Image.Image, shape: Shape) -> Image.Image:
    """Stretch the whole image to the size or, with a crop, scale it to cover that and keep the centre."""
    height, width = shape.size
    kernel = Image.Resampling[shape.kernel.upper()]
    (high, wide), (top, left) = covering((image.height, image.width), shape.size, shape.crop)
    across = [x * image.width / wide for x in (left, left + width)]
    down = [y * image.height / high for y in (top, top + height)]
    return image.resize((width, height), kernel, (across[0], down[0], across[1], down[1]))


def _deep_grey(image: Image.Image) -> tuple[np.ndarray, int]:
    """Return a deep grey image's values, and that of white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else _DEEP_WHITE
    if not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(
            f"its values leave the range 0 to {white:,}; store such measurements as arrays in an .npz file"
        )
    return values, white


def _as_bytes(image: Image.Image) -> tuple[Image.Image, int]:
    """Pillow would clip deep images at 255."""
    values, white = _deep_grey(image)
    dim = Trait.DIM.value if values.max() < white / 4 else 0
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8)), dim


def _flattened(image: Image.Image) -> Image.Image:
    """On white or, if what is drawn is light, on black, so that neither black nor white ink vanishes."""
    grey = np.asarray(image.convert("L"), np.float32)
    alpha = np.asarray(image.getchannel("A"), np.float32)
    light = (grey * alpha).sum() > 127.5 * alpha.sum()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if light else "white"), image)


def as_grey(pixels: np.ndarray) -> np.ndarray:
    """The luma of ITU-R 601, with a channel axis. Equal channels keep their value. 16 bits become floats."""
    if pixels.dtype == np.uint16:
        return (pixels @ np.array([[77], [150], [29]]) / 256).astype(np.float32)
    red, green, blue = (pixels[..., n : n + 1].astype(np.uint16) for n in range(3))
    return ((77 * red + 150 * green + 29 * blue + 128) >> 8).astype(np.uint8)
