"""The reader of a text file, or of a folder of them, a chunk at a time."""

import codecs
import dataclasses
import functools
import gzip
import hashlib
import io
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._memory import size_text
from rpe_jax._names import key_of, natural_order
from rpe_jax._text import format_list
from rpe_jax.data.images.files import ENDINGS as IMAGE_ENDINGS
from rpe_jax.data.options import DataOptions, describe_a_table, describe_a_text
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.files import ending_of, first_lines, open_data
from rpe_jax.data.readers.folders import SplitFiles, count_endings, files_to_read, find_splits, list_files
from rpe_jax.data.readers.reader import Collection, Reader, parsed_once, role_of
from rpe_jax.data.schema import Request, Schema, TextSchema, require_schema
from rpe_jax.data.tables.columns import expected_columns
from rpe_jax.data.tables.reader import TableFolder
from rpe_jax.data.text.ids import Blocks, TextCache, text_schema
from rpe_jax.data.text.vocabulary import CODE_POINTS, code_points, encode_revision_1, quoted_characters, vocabulary_of

logger = logging.getLogger("rpe_jax")
ENDINGS = frozenset({"txt", "text", "md", "markdown", "rst", "tex"})
_CHUNK = 2**20  # characters
_LONGEST_LINE = 2**20
_MOST_COMPRESSION = 1032  # that gzip reaches
_CONTROLS = re.compile(r"[\x01-\x08\x0e-\x19]")


def list_texts(path: Path, schema: Schema) -> SplitFiles:
    """Return a file with those of its other splits, or a folder's files in reading order: by split, and then by name.

    If most of a folder's files have the ending of a text, the others are left out.
    """
    if not path.is_dir():
        return files_to_read(path, schema)
    endings = count_endings(path, limits.FILES)
    are_mostly_texts = 2 * sum(endings[ending] for ending in ENDINGS) >= endings.total()
    listed = list_files(path, ENDINGS if are_mostly_texts else None)
    by_name = {file.relative_to(path).as_posix(): file for file in listed}
    names = sorted(by_name, key=natural_order)
    roles = find_splits(names if schema.revision > 1 else list(map(_first_split_word, names)))
    files: SplitFiles = dict.fromkeys(by_name[name] for name in names)
    if roles is not None:
        unnamed = [file.name for file, role in zip(files, roles, strict=True) if role is None]
        if unnamed:
            logger.warning(f"{path} names its splits, so files that are in none are left out: {format_list(unnamed)}.")
        named = [(file, role) for file, role in zip(files, roles, strict=True) if role is not None]
        files = dict(sorted(named, key=lambda item: item[1]))
    last = list(files)[-1].relative_to(path)
    logger.info("%s is read as one text: %s files, by split and name, up to %s.", path, f"{len(files):,}", last)
    return files


def _first_split_word(name: str) -> str:
    return next((word for word in re.split(r"[\W_\d]+", name) if role_of(word) is not None), "")


def require_unpacked_size(source: Path, files: list[Path]) -> None:
    """Refuse files that unpack to more than the limit.

    Gzip stores a size only modulo 4 GiB, and unpacking takes long, so the whole is judged by what has been unpacked.
    """
    sizes = [file.stat().st_size for file in files]
    total = sum(sizes)
    if total * _MOST_COMPRESSION <= limits.CORPUS_BYTES:
        return
    packed = 0
    unpacked = 0
    for path, size in zip(files, sizes, strict=True):
        with open_data(path) as file:
            if not isinstance(file, gzip.GzipFile):
                unpacked += size
            while isinstance(file, gzip.GzipFile) and (block := file.read(_CHUNK)):
                unpacked += len(block)
                expected = unpacked * total // (packed + os.lseek(file.fileno(), 0, os.SEEK_CUR))
                if min(expected, 64 * unpacked) > limits.CORPUS_BYTES:
                    raise UsageError(
                        f"{source} unpacks to about {size_text(expected)}, judging by its start, and the limit is "
                        f"{size_text(limits.CORPUS_BYTES)}. Give a part of it or, if it is smaller, unpack it."
                    )
        packed += size


def read_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's text in its `plain_form`. A byte-order mark overrides the encoding, by default UTF-8."""
    from bs4.dammit import EncodingDetector

    with open_data(path) as file:
        _, marked = EncodingDetector.strip_byte_order_mark(file.read(4))
        codec = marked or codecs.lookup(encoding or "utf-8").name
        file.seek(0)
        decoded = io.TextIOWrapper(file, codec)  # pyright: ignore[reportArgumentType]
        try:
            while chunk := decoded.read(_CHUNK):
                chunk += decoded.readline(_LONGEST_LINE)  # so that an accent stays with its letter
                if _is_binary(chunk):
                    raise _binary(path)
                yield plain_form(chunk)
        except UnicodeError as error:
            raise _undecodable(path, codec, error) from None
        finally:
            decoded.detach()


def plain_form(text: str) -> str:
    """Return a text without byte-order marks, with one kind of line end, and with accents joined to their letters."""
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _is_binary(text: str) -> bool:
    sample = text[:4096]
    return "\0" in text or 50 * len(_CONTROLS.findall(sample)) > len(sample) + 100


def _binary(path: Path) -> UsageError:
    return UsageError(
        f"{path} is a binary file, not text: it has a NUL or many other control characters. Save token ids with "
        "numpy.save. If it is text in UTF-16 or UTF-32, name that, as with --text-encoding utf-16-le."
    )


def _undecodable(path: Path, codec: str, error: UnicodeError) -> UsageError:
    if not isinstance(error, UnicodeDecodeError):
        return UsageError(f"{path} is not text in {codec}: {error}. Name its encoding with --text-encoding.")
    if not codec.startswith(("utf-16", "utf-32")) and _is_binary(error.object.decode("latin-1")):
        return _binary(path)
    before = error.object[max(0, error.start - 30) : error.start].decode(codec, "ignore")
    return UsageError(
        f"{path} is not text in {codec}: it has the byte 0x{error.object[error.start]:02X} after {before!r}. Save it "
        "as UTF-8, or name its encoding, as with --text-encoding cp1252."
    )


class TextFiles(Reader):
    """One text, or a folder's files one after another."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if describe_a_table(options):
            return False
        if describe_a_text(options):
            return True
        if options.task is not None:
            return False
        if not path.is_dir():
            return ending_of(path.name) in ENDINGS and not _has_a_header(path, options)
        if TableFolder.recognises(path, options):
            return False
        endings = count_endings(path)
        return IMAGE_ENDINGS.isdisjoint(endings) and 2 * sum(endings[each] for each in ENDINGS) > endings.total()

    def infer(self, request: Request) -> TextSchema:
        schema = text_schema(request, "text", "text_encoding")
        if schema.tokenizer_json is not None:
            return schema
        characters = self._characters(schema)
        if not characters.strip():
            raise UsageError(f"{self.path} is empty, or holds nothing but white space.")
        return dataclasses.replace(schema, characters=characters)

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, TextSchema, self.path)
        vocabulary = vocabulary_of(schema)
        encode = vocabulary.encode
        if schema.revision == 1 and schema.tokenizer_json is not None:
            encode = functools.partial(encode_revision_1, schema.tokenizer_json)
        if schema.characters is not None:
            unknown = sorted(set(self._characters(schema)).difference(schema.characters))
            fault = f"{self.path} has characters that are not in the run's vocabulary: {quoted_characters(unknown)}."
            if unknown and not schema.options.skip_unreadable:
                raise UsageError(f"{fault} To score the text without them, add --skip-unreadable.")
            if unknown:
                logger.warning("%s They are left out.", fault)
        copies = self._copies(schema)
        if copies:
            logger.info("Files that repeat an earlier one are left out: %s.", format_list(copies))

        def blocks() -> Blocks:
            for role, chunks in self._chunks_by_role(schema):
                yield from ((role, ids) for ids in encode(chunks))

        key = hashlib.sha256(ascii((schema.characters, schema.tokenizer_json)).encode()).hexdigest()
        return Collection(self._entry(schema, key).stream(vocabulary, blocks()))

    @parsed_once
    def _files(self, schema: TextSchema) -> SplitFiles:
        return list_texts(self.path, schema)

    def _entry(self, schema: TextSchema, key: str) -> TextCache:
        return TextCache(self.path, list(self._files(schema)), schema.revision, schema.options.text_encoding, key)

    def _copies(self, schema: TextSchema) -> list[Path]:
        """Return the files whose text is that of an earlier one. They are left out, so that none is in two splits."""
        if schema.revision == 1:
            return []
        paths = list(self._files(schema))

        def find() -> list[int]:
            require_unpacked_size(self.path, paths)  # here, since no text has been read yet
            if len(paths) == 1:
                return []
            firsts = {}
            for index, path in enumerate(paths):
                digest = hashlib.sha256()
                for chunk in read_chunks(path, schema.options.text_encoding):
                    digest.update("".join(chunk.split()).encode(errors="surrogatepass"))  # white space does not count
                firsts.setdefault(digest.digest(), index)
            return sorted(set(range(len(paths))).difference(firsts.values()))

        return [paths[index] for index in self._entry(schema, "copies").facts(find)]

    def _characters(self, schema: TextSchema) -> str:
        def find() -> str:
            seen = np.zeros(CODE_POINTS, bool)
            for _, chunks in self._chunks_by_role(schema):
                for chunk in chunks:
                    seen[code_points(chunk)] = True
            return "".join(map(chr, np.flatnonzero(seen).tolist()))

        return self._entry(schema, "characters").facts(find)

    def _chunks_by_role(self, schema: TextSchema) -> Iterator[tuple[int | None, Iterator[str]]]:
        copies = set(self._copies(schema))
        files = self._files(schema)
        for role, own in itertools.groupby((file for file in files if file not in copies), files.__getitem__):
            yield role, _joined(list(own), schema.options.text_encoding)


def _joined(files: list[Path], encoding: str | None) -> Iterator[str]:
    """Yield the files' text. Each starts on a line of its own."""
    last = "\n"
    for file in files:
        if last != "\n":
            last = "\n"
            yield last
        for chunk in read_chunks(file, encoding):
            last = chunk[-1:] or last
            yield chunk


def _has_a_header(path: Path, options: DataOptions) -> bool:
    """Tell whether one of a file's first lines names the usual columns of a table."""
    columns = [keys for keys in expected_columns(options) if keys]
    for line in first_lines(path, options.text_encoding):
        cells = {key_of(cell).strip("\"'") for cell in re.split(r"[,;\t|]", line)}
        if all(keys & cells for keys in columns):
            return True
    return False
