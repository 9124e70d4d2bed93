"""Token ids: a user's own, in a NumPy file or an array, and a text's in the cache, which is memory-mapped."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rpe_jax._errors import UsageError, require_at_most
from rpe_jax._memory import size_text
from rpe_jax._text import format_list
from rpe_jax.data.arrays.files import ArrayFile, open_arrays
from rpe_jax.data.lazy import MappedFile, Stream
from rpe_jax.data.options import DataOptions, describe_a_text, require_effect
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.cache import CacheEntry, file_stamp
from rpe_jax.data.readers.folders import SplitFiles, files_to_read, split_in
from rpe_jax.data.readers.reader import TRAIN, Collection, Reader
from rpe_jax.data.schema import Request, Schema, TextSchema, require_schema
from rpe_jax.data.text.splits import DEFAULT_CONTEXT
from rpe_jax.data.text.vocabulary import UNKNOWN, Vocabulary, fetch_tokenizer, vocabulary_of
from rpe_jax.tasks import TEXT_TASK

# Ids in order, each block with its split's index in `ROLES`, or with None if the data names no splits.
Blocks = Iterable[tuple[int | None, np.ndarray]]
_BLOCK = 2**20  # ids


class TextCache:
    """What has been worked out from a text's files, in the way that `key` names."""

    def __init__(self, source: Path, files: Sequence[Path], *key: object) -> None:
        self.source = source
        self.size = sum(file.stat().st_size for file in files)
        if self.size > limits.CORPUS_BYTES:
            raise UsageError(f"{source} has {size_text(self.size)}, and the limit is {size_text(limits.CORPUS_BYTES)}.")
        self._entry = CacheEntry.of((str(source.resolve()), *key), map(file_stamp, files))

    def facts(self, work_out: Callable[[], Any]) -> Any:
        """Return the JSON value that `work_out` gives, or gave before."""
        return self._entry.get(lambda file: work_out()).facts

    def stream(self, vocabulary: Vocabulary, blocks: Blocks) -> Stream:
        """Return the ids without the unknown ones. The blocks are read only if the cache lacks them."""
        dtype = np.min_scalar_type(max(len(vocabulary.names) - 1, 0))

        def write(file: IO[bytes]) -> dict[str, Any]:
            starts: dict[int | None, int] = {}
            count = 0
            for role, ids in blocks:
                known = ids[ids != UNKNOWN].astype(dtype)
                file.write(known.data)
                starts.setdefault(role, count)
                count += len(known)
            stretches = list(zip(starts, starts.values(), [*list(starts.values())[1:], count], strict=False))
            return {"count": count, "stretches": stretches}

        path, facts = self._entry.get(write, self.size)
        if not facts["count"]:
            raise UsageError(f"{self.source} is empty: it has no {vocabulary.unit} to read.")
        named = {role: range(start, stop) for role, start, stop in facts["stretches"] if role is not None}
        return Stream(MappedFile(path, (facts["count"],), dtype), vocabulary.names, vocabulary.unit, named)


class IdFile(Reader):
    """One array of ids, or one for each split."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if path.is_dir() or not ArrayFile.recognises(path, options):
            return False
        if describe_a_text(options) or options.task is not None:
            return describe_a_text(options)
        with contextlib.suppress(UsageError), open_arrays(path) as arrays:
            headers = (open_array() for open_array in arrays.values())
            are_ids = all(len(header.shape) == 1 and header.dtype.kind in "iu" for header in headers)
            return are_ids and bool(_roles(list(arrays), path))
        return False

    def infer(self, request: Request) -> TextSchema:
        schema = text_schema(request, "token ids")
        if schema.tokenizer_json is not None:
            return schema
        files = files_to_read(self.path, schema)
        entry = TextCache(self.path, list(files), "size")
        size = entry.facts(lambda: 1 + max(int(ids.max()) for _, ids in _read_blocks(files, limits.VOCABULARY)))
        return dataclasses.replace(schema, vocabulary_size=size)

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, TextSchema, self.path)
        vocabulary = vocabulary_of(schema)
        files = files_to_read(self.path, schema)
        size = len(vocabulary.names)
        return Collection(TextCache(self.path, list(files), size).stream(vocabulary, _read_blocks(files, size)))


def _read_blocks(files: SplitFiles, vocabulary_size: int) -> Blocks:
    for path, file_role in files.items():
        with open_arrays(path) as arrays:
            for role, key in _roles(list(arrays), path):
                shape, _, dtype, file, _ = arrays[key]()
                _require_ids(shape, dtype, str(path))
                for left in range(math.prod(shape), 0, -_BLOCK):
                    count = min(left, _BLOCK)
                    ids = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
                    _require_known(ids, vocabulary_size, str(path))
                    yield role if file_role is None else file_role, ids.astype(np.int32)


def read_id_array(given: Any, request: Request, name: str) -> tuple[Collection, TextSchema]:
    """Return a caller's own ids, which are not copied, and their schema."""
    ids = np.asarray(given)
    _require_ids(ids.shape, ids.dtype, name)
    schema = text_schema(request, "token ids")
    if schema.tokenizer_json is None:
        _require_known(ids, limits.VOCABULARY, name)
        schema = dataclasses.replace(schema, vocabulary_size=1 + int(ids.max()))
    else:
        _require_known(ids, len(vocabulary_of(schema).names), name)
    vocabulary = vocabulary_of(schema)
    return Collection(Stream(ids.ravel(), vocabulary.names, vocabulary.unit, {})), schema


def _roles(keys: list[str], path: Path) -> list[tuple[int | None, str]]:
    """Return each array's split and key, in the order of the splits."""
    if len(keys) == 1:
        return [(None, keys[0])]
    by_role = {split_in(key): key for key in keys}
    if None in by_role or TRAIN not in by_role or len(by_role) < len(keys):
        raise UsageError(
            f"For a language model, {path} must hold one array of token ids, or one each called train, validation and "
            f"test. It has {format_list(keys, 20)}."
        )
    return sorted(by_role.items(), key=lambda item: item[0] or 0)


def _require_ids(shape: tuple[int, ...], dtype: np.dtype, where: str) -> None:
    if dtype.kind not in "iu" or math.prod(shape) not in shape:
        raise UsageError(
            f"Token ids are one row of whole numbers, but {where} holds {dtype} {list(shape)}. Join several rows with "
            "ravel, and convert floats with astype."
        )
    if 0 in shape:
        raise UsageError(f"{where} is empty: it has no token ids.")


def _require_known(ids: np.ndarray, vocabulary_size: int, where: str) -> None:
    for extreme in int(ids.min()), int(ids.max()):
        if not 0 <= extreme < vocabulary_size:
            raise UsageError(f"{where} has the id {extreme:,}, but ids run from 0 to {vocabulary_size - 1:,}.")


def text_schema(request: Request, kind: str, *usable: str) -> TextSchema:
    """Return the schema of any text, but for a vocabulary that comes from the data."""
    options = request.options
    if options.task not in (None, TEXT_TASK):
        raise UsageError(f"--task {options.task} does not apply to {kind}, whose task is {TEXT_TASK}. Leave it out.")
    require_effect(options, ("task", "test_fraction", "context", "tokenizer", *usable), kind)
    require_at_most(limits.TOKENS, context=options.context)
    tokenizer_json = None
    if options.tokenizer is not None:
        tokenizer_json = fetch_tokenizer(options.tokenizer)
    schema = request.schema(TextSchema, tokenizer_json=tokenizer_json)
    return schema.resolved(task=TEXT_TASK, context=options.context or DEFAULT_CONTEXT)
