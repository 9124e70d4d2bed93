"""The ways from text to token ids and back."""

import abc
import functools
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rpe_jax._errors import UsageError, require_extra
from rpe_jax._text import format_list
from rpe_jax.data.schema import TextSchema

UNKNOWN = -1
CODE_POINTS = 0x110000
_PART_OF_A_CHARACTER = "\ufffd"
_PIECE = 2**14  # characters that a tokenizer takes at once
_BATCH = 64  # pieces
_MARGIN = 128  # characters on either side of a cut that may bear on its tokens
_TRIES = 16  # places that are tried for one cut
_LAST_WORD = re.compile(r"(?s).*\S(?= \S)")  # up to the last single space


class Vocabulary(abc.ABC):
    """The tokens of a language model.

    Attributes:
        names: of the tokens, by id.
        unit: what tokens are called in messages.
    """

    names: tuple[str, ...]
    unit = "tokens"

    @abc.abstractmethod
    def encode(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield the ids of a text that arrives in chunks. A character that has none gives `UNKNOWN`."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the ids of a short text, all of which must be known."""
        return [index for ids in self.encode([prompt]) for index in ids.tolist()]

    def decode_after(self, earlier: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """Yield the text that `ids` add to the earlier ones, as they arrive.

        A token's text may depend on the one before it, and a character may take several tokens.
        """
        shown = list(earlier)
        waiting = []
        for index in ids:
            waiting.append(index)
            piece = self._added_text(shown, waiting)
            if piece and not piece.endswith(_PART_OF_A_CHARACTER):
                yield piece
                shown = waiting
                waiting = []
        if waiting:
            yield self._added_text(shown, waiting)

    def _added_text(self, earlier: list[int], ids: list[int]) -> str:
        return self.decode(earlier + ids)[len(self.decode(earlier)) :]


class Characters(Vocabulary):
    """An id for each of some characters."""

    unit = "characters"

    def __init__(self, characters: str) -> None:
        self.names = tuple(characters)
        self._ids = np.full(CODE_POINTS, UNKNOWN, np.int32)
        self._ids[code_points(characters)] = np.arange(len(characters))

    def encode(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        return (self._ids[code_points(chunk)] for chunk in chunks)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.names[index] for index in ids)

    def encode_prompt(self, prompt: str) -> list[int]:
        unknown = sorted(set(prompt).difference(self.names))
        if unknown:
            raise _unknown_in_prompt(unknown)
        return super().encode_prompt(prompt)


class Subwords(Vocabulary):
    """A tokenizer of the `tokenizers` library, from the content of its `tokenizer.json`."""

    def __init__(self, description: str) -> None:
        self._tokenizer = _whole_text_tokenizer(description)
        if getattr(self._tokenizer.model, "unk_token", "") is None:
            self._tokenizer.model.unk_token = "<not in the vocabulary>"  # BPE then fails where it would drop characters
        model = json.loads(description)["model"]
        self._unknown_id = model.get("unk_id", self._tokenizer.get_vocab().get(model.get("unk_token")))
        tokens = {index: token for token, index in self._tokenizer.get_vocab().items()}
        self.names = tuple(tokens.get(index, f"<unused id {index}>") for index in range(max(tokens, default=-1) + 1))

    def encode(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        count = 0
        unknown = 0
        for ids in self._encode_pieces(chunks):
            count += len(ids)
            unknown += np.count_nonzero(ids == self._unknown_id)
            yield ids
        if 4 * unknown > count:  # a model that only ever predicts it would score well
            raise UsageError(
                f"{unknown / count:.0%} of this text's tokens are the tokenizer's unknown token. Train with a "
                "--tokenizer for its language, or with one of bytes, such as openai-community/gpt2."
            )

    def _encode_pieces(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids are those of the whole text. A tokenizer marks a text's start, so a piece follows its context."""
        pieces = self._pieces(chunks)
        last = ""
        while batch := list(itertools.islice(pieces, _BATCH)):
            contexts = [_context(piece) for piece in (last, *batch[:-1])]
            joined = [context + piece for context, piece in zip(contexts, batch, strict=True)]
            for context_ids, ids in zip(self._ids(contexts), self._ids(joined), strict=True):
                yield np.array(ids[len(context_ids) :], np.int32)
            last = batch[-1]

    def _pieces(self, chunks: Iterable[str]) -> Iterator[str]:
        """Cut a text between tokens. A tokenizer needs a hundred times the memory of what it is given at once."""
        text = ""
        place = _PIECE
        for chunk in chunks:
            text += chunk
            while place + _MARGIN <= len(text):
                cut = self._cut_before(text, place)
                if cut is None:
                    place += _PIECE
                    continue
                yield text[:cut]
                text = text[cut:]
                place = _PIECE
        yield text

    def _cut_before(self, text: str, place: int) -> int | None:
        """Return a place near this one across which no token reaches, if there is one."""
        first = _end_of_words(text, place - _MARGIN, place)
        for cut in range(first, first - _TRIES, -1):
            after = text[cut : _end_of_words(text, cut, cut + _MARGIN)]
            # Tokens of a fixed length, such as groups of digits, depend on where their context starts.
            contexts = {_context(text[cut - length : cut]) for length in (_MARGIN, _MARGIN - 1)}
            continuations = {self._continuation(context, after) for context in contexts}
            if len(continuations) == 1 and None not in continuations:
                return cut
        return None

    def _continuation(self, context: str, text: str) -> tuple[int, ...] | None:
        """Return the ids that a text adds to its context's, or None if it changes those."""
        before, across = self._ids([context, context + text])
        if across[: len(before)] != before:
            return None
        return tuple(across[len(before) :])

    def _ids(self, texts: list[str]) -> list[list[int]]:
        try:
            return [encoded.ids for encoded in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the library raises no narrower kind
            unknown = [character for character in sorted(set().union(*texts)) if not self._knows(character)]
            raise UsageError(
                f"The tokenizer has no token for {quoted_characters(unknown) or 'a part'} in this text, and no unknown "
                "token. Remove those, or train with a --tokenizer of bytes, such as openai-community/gpt2."
            ) from error

    def _knows(self, character: str) -> bool:
        try:
            self._tokenizer.encode(character, add_special_tokens=False)
        except Exception:  # the library raises no narrower kind
            return False
        return True

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def encode_prompt(self, prompt: str) -> list[int]:
        """A tokenizer's normalizer may drop a character, and its unknown token would stand in for others."""
        visible = sorted(character for character in set(prompt) if not character.isspace())
        broken = [character for character in visible if unicodedata.category(character) == "Cs"]
        if broken:
            raise _unknown_in_prompt(broken)
        (ids,) = self._ids([prompt])
        unknown = [each for each in visible if self._knows(each) and self._ids([each]) == [[]]]
        encoded = self._tokenizer.encode(prompt, add_special_tokens=False)
        for index, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            if index == self._unknown_id and self.names[index] != prompt[start:stop]:
                unknown.append(prompt[start:stop])
        if unknown:
            raise _unknown_in_prompt(unknown)
        return ids


class Numbers(Vocabulary):
    """Ids whose meaning is not known. As text, they are numbers between spaces."""

    def __init__(self, size: int) -> None:
        self.names = tuple(map(str, range(size)))

    def encode(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        raise UsageError("This run was trained on token ids without a --tokenizer, so it cannot read text. Give ids.")

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {index}" for index in ids)

    def encode_prompt(self, prompt: str) -> list[int]:
        words = prompt.replace(",", " ").split()
        unknown = sorted(set(words).difference(self.names))
        if unknown:
            raise UsageError(
                f"This run was trained on token ids, so a prompt is numbers from 0 to {len(self.names) - 1} between "
                f"spaces; got {format_list(map(repr, unknown))}."
            )
        return list(map(int, words))


def vocabulary_of(schema: TextSchema) -> Vocabulary:
    """Return the vocabulary that a schema keeps."""
    if schema.tokenizer_json is not None:
        return _subwords(schema.tokenizer_json)
    if schema.characters is not None:
        return Characters(schema.characters)
    return Numbers(schema.vocabulary_size)


_subwords = functools.lru_cache(maxsize=2)(Subwords)


def fetch_tokenizer(name: str) -> str:
    """Return the JSON of the tokenizer in a file or a folder, or of a model `OWNER/NAME[@REVISION]` on the Hub."""
    tokenizer = _tokenizer_class()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises at a name like ~draft
    if os.path.lexists(path):
        file = path / "tokenizer.json" if path.is_dir() else path
        try:
            return tokenizer.from_str(file.read_text("utf-8-sig")).to_str()
        except Exception as error:  # the library raises no narrower kind
            raise UsageError(f"{file} cannot be read as the tokenizer.json of a tokenizer: {error}.") from error
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name):
        raise UsageError(f"There is no tokenizer file {name}, and it is not a name such as openai-community/gpt2.")
    model, _, revision = name.partition("@")
    try:
        return tokenizer.from_pretrained(model, revision or "main").to_str()
    except Exception as error:  # the Hub's client has errors of its own
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(
            f"There is no file {name}, and the Hugging Face Hub gave no tokenizer of that name ({reason}). Check the "
            "name or, without a network, give the path of a tokenizer.json."
        ) from error


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def quoted_characters(parts: Iterable[str]) -> str:
    """List characters or words for a message. A character has its code point, since it may be invisible."""
    names = [f"{part!r} (U+{ord(part):04X})" if len(part) == 1 else repr(part) for part in dict.fromkeys(parts)]
    return format_list(names, 10)


def encode_revision_1(description: str, chunks: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield the ids that runs of revision 1 were trained on: each piece's alone, without unknown characters."""
    tokenizer = _whole_text_tokenizer(description)
    rest = ""
    for chunk in chunks:
        pieces = []
        rest += chunk
        while len(rest) > _PIECE:
            pieces.append(rest[: _end_of_words(rest, 0, _PIECE)])
            rest = rest[len(pieces[-1]) :]
        yield from (np.array(each.ids, np.int32) for each in tokenizer.encode_batch(pieces, add_special_tokens=False))
    yield np.array(tokenizer.encode(rest, add_special_tokens=False).ids, np.int32)


def _unknown_in_prompt(parts: list[str]) -> UsageError:
    return UsageError(
        f"The prompt has characters that are not in this run's vocabulary: {quoted_characters(parts)}. Leave them out."
    )


def _whole_text_tokenizer(description: str) -> Any:
    tokenizer = _tokenizer_class().from_str(description)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _tokenizer_class() -> Any:
    require_extra("tokenizers", "text")
    from tokenizers import Tokenizer

    return Tokenizer


def _end_of_words(text: str, start: int, stop: int) -> int:
    """Return the end of the last whole word in this range, or else the range's."""
    words = _LAST_WORD.match(text, start, stop)
    return stop if words is None else words.end()


def _context(text: str) -> str:
    """Return the end of a text, from a space if there is one."""
    end = text[-_MARGIN:]
    return end[max(end.find(" "), 0) :]
