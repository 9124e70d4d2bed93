"""Opening a data file, compressed or not, so that every fault is reported with the file's name."""

import codecs
import contextlib
import gzip
import io
import re
import tarfile
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from rpe_jax._errors import UsageError
from rpe_jax._memory import size_text
from rpe_jax.data.readers import limits

_INVISIBLE = re.compile("[\ufeff\u200b\u2060\x1a]")
_AS_TABLE = "Save it as CSV, Parquet or .xlsx, or give a pandas DataFrame to load_dataset."
_OTHER_FORMATS = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), ("JSON", _AS_TABLE)),
    **dict.fromkeys(("xls", "xlsb", "ods", "numbers"), ("a spreadsheet format other than .xlsx", _AS_TABLE)),
    **dict.fromkeys(("feather", "arrow"), ("Arrow's format", _AS_TABLE)),
    **dict.fromkeys(("sav", "dta", "sas7bdat", "rds", "rdata"), ("a statistics program's format", _AS_TABLE)),
    **dict.fromkeys(
        ("sdf", "mol", "mol2", "pdb", "cif"), ("a chemical format", "Convert it to .xyz, as Open Babel does.")
    ),
    **dict.fromkeys(("h5", "hdf5", "nc"), ("HDF5", "Save its arrays in an .npz file.")),
    **dict.fromkeys(("pkl", "pickle", "pt", "pth"), ("Python's pickle", "Save its arrays in an .npz file.")),
    **dict.fromkeys(("tar", "tgz", "7z", "rar", "bz2", "xz"), ("an archive format", "Unpack it, and name its folder.")),
    "mat": ("MATLAB's format", "Save its arrays in an .npz file."),
    "arff": ("ARFF", "Use the .ts version of the data set, or save it as CSV."),
}


def damaged(file: Path | str, fault: str) -> UsageError:
    """Build the error for a file whose content is wrong."""
    return UsageError(f"{file} is damaged: {fault}. Replace it with a complete copy.")


@contextlib.contextmanager
def open_data(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file's bytes. Its content says whether it is gzipped: browsers unpack and keep the ending."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield unpacked
            else:
                yield file
    except EOFError as error:
        raise damaged(path, "it is truncated") from error
    except (gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise damaged(path, f"it cannot be unpacked ({error})") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from error


def first_bytes(path: Path) -> bytes:
    """Return the bytes that tell a file's format. A folder has none."""
    try:
        if path.is_dir():
            return b""
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is neither a folder nor an ordinary file. Save the data to a file first.")
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error


def ending_of(name: str) -> str:
    """Return a file name's ending in lower case, without its point, and before any `.gz`."""
    _, point, ending = name.lower().removesuffix(".gz").rpartition(".")
    return ending if point else ""


def refuse_other_format(path: Path, ending: str) -> None:
    """Name the format of a file, or of a folder's files, if it is a known one that is not read."""
    if ending in _OTHER_FORMATS:
        name, advice = _OTHER_FORMATS[ending]
        raise UsageError(f"The data in {path} is in {name} (.{ending}), which is not read. {advice}")


def too_large(path: Path) -> UsageError:
    return UsageError(f"{path} is larger than the limit of {size_text(limits.TEXT_BYTES)} for text. Use an .npz file.")


def decode_text(content: bytes, encoding: str | None) -> str:
    """Return bytes as text. They are in Unicode, or else in `encoding`, by default Windows-1252."""
    from bs4.dammit import UnicodeDammit

    named = codecs.lookup(encoding or "cp1252").name
    encodings = [named] if named.startswith("utf") else ["utf-8", named]  # UTF-16 can pass for UTF-8
    return UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


def read_text(path: Path, encoding: str | None) -> str:
    """Return a file's text, without invisible marks."""
    with open_data(path) as file:
        size = path.stat().st_size
        if size > limits.TEXT_BYTES:
            raise too_large(path)
        blocks = []
        while block := file.read(max(size, 2**16)):  # a plain file is one block, which is not copied again
            blocks.append(block)
            if file.tell() > limits.TEXT_BYTES:
                raise too_large(path)
    text = decode_text(b"".join(blocks), encoding) if blocks else ""
    if "\0" in text and text.count("\0") < len(text) / 20 and "\x01" not in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise damaged(path, f"line {line} has a NUL character, which an interrupted write may leave")
    if "\0" in text:
        raise UsageError(
            f"{path} is not a folder, an .npz file, or CSV or other text. If it is text, save it as UTF-8, or name its "
            "encoding, such as utf-16-le, with --text-encoding."
        )
    return text if text.isascii() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def first_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the start of a file, which shows whether it has a table's header."""
    with open_data(path) as file:
        return split_lines(decode_text(file.read(2**13), encoding))[:20]


def split_lines(text: str) -> list[str]:
    """Split at line ends alone, and not at a form feed and the like, as `str.splitlines` does."""
    return re.split(r"\r\n|\r|\n", text)
