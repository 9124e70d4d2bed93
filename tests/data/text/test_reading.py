"""Texts and token ids as data sets."""

import dataclasses
import gzip
import hashlib
import unicodedata

import numpy as np
import pytest

from rpe_jax import UsageError
from rpe_jax.data import DATASETS, TEXT, Dataset, data_to_score, load_dataset, with_context
from rpe_jax.data.builtin import published
from rpe_jax.data.loading import load_again
from rpe_jax.data.readers import limits
from rpe_jax.data.text import passages, reader, vocabulary
from tests.data.builtin.server import Host
from tests.data.text.samples import prose, write_tokenizer
from tests.data.trained import trained_on

STORY = prose(400)


def ids_of(split):
    """Return the first input and then every target."""
    targets = np.asarray(split.labels).ravel()
    return [int(split.inputs[0][0]), *targets[targets >= 0].tolist()]


def text_of(data, *roles):
    roles = roles or ("validation", "train", "test")
    return "".join(data.class_names[index] for role in roles for index in ids_of(getattr(data, role)))


def load(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(path, **{"context": 8} | options)


def test_the_splits_are_stretches_that_cover_the_text_once(tmp_path):
    (tmp_path / "story.txt").write_text(STORY, "utf-8")
    data = load_dataset(tmp_path / "story.txt")
    assert (data.task, data.train.inputs.shape[1]) == ("next-token", 128)
    assert text_of(data) == STORY
    assert text_of(data, "test") == STORY[int(0.9 * len(STORY)) :]
    inputs, targets = np.asarray(data.train.inputs).ravel(), np.asarray(data.train.labels).ravel()
    count = np.count_nonzero(targets >= 0)
    np.testing.assert_array_equal(inputs[1:count], targets[: count - 1])


@pytest.mark.parametrize("length", [100, 101, 108, 109])
def test_every_epoch_has_each_training_token_as_a_target_once(length):
    data = Dataset.from_arrays(np.arange(length), context=8)
    wanted = ids_of(data.train)[1:]
    starts = set()
    for epoch in range(12):
        examples = TEXT.for_epoch(data.train.examples(), 0, epoch)
        inputs, targets = np.asarray(examples.inputs), np.asarray(examples.targets)
        assert sorted(targets[targets >= 0]) == wanted
        np.testing.assert_array_equal(targets[targets >= 0], inputs[targets >= 0] + 1)
        starts.add(inputs[0, 0])
    assert len(starts) > 3


@pytest.mark.parametrize("context", [1, 5, 8, 19])
def test_another_context_has_the_same_targets(context):
    test = Dataset.from_arrays(np.arange(200), context=8).test
    other = with_context(test, context)
    assert other.inputs.shape[1] == context
    assert ids_of(other) == list(range(180, 200))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("bom.txt", STORY.encode("utf-8-sig"), {}),
        ("windows.txt", STORY.replace("\n", "\r\n").encode(), {}),
        ("mac.txt", STORY.replace("\n", "\r").encode(), {}),
        ("accents.txt", unicodedata.normalize("NFD", STORY).encode(), {}),
        ("notepad.TXT", STORY.replace("\n", "\r\n").encode("utf-16"), {}),
        ("wide.txt", STORY.encode("utf-16-le"), {"text_encoding": "utf-16-le"}),
        ("western.txt", STORY.encode("cp1252"), {"text_encoding": "cp1252"}),
        ("packed.txt.gz", gzip.compress(STORY.encode()), {}),
        ("source.py", STORY.encode(), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_how_a_text_is_saved_changes_nothing(name, content, options, tmp_path, monkeypatch):
    clean = load(tmp_path / "clean.txt", STORY)
    monkeypatch.setattr(reader, "_CHUNK", 7)
    data = load(tmp_path / name, content, **options)
    assert (data.fingerprint, data.class_names) == (clean.fingerprint, clean.class_names)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"\xef\xbb\xbf \r\n", {}, "is empty"),
        (np.random.default_rng(0).bytes(5000), {}, "binary file"),
        (STORY.encode("utf-16-le"), {}, "--text-encoding utf-16-le"),
        (STORY.encode("cp1252"), {}, "not text in utf-8.*0xE.*--text-encoding"),
        (STORY, {"text_encoding": "klingon"}, "klingon"),
        ("To be.", {}, "too short for a context of 8"),
        (STORY, {"context": 5000}, "too short for a context of 5,000"),
        (STORY, {"task": "regression", "context": None}, "story.txt"),
        (STORY, {"fold": (0, 5)}, "--fold does not apply to text"),
        (STORY, {"tokenizer": "missing.json"}, "no tokenizer file"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_bad_text_gets_a_message_that_names_the_cause(content, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "story.txt", content, **options)


def test_a_folder_is_read_in_the_natural_order_of_its_names(tmp_path):
    (folder := tmp_path / "book").mkdir()
    chapters = {"part10.txt": prose(100, 1), "part2.txt": prose(100, 2).rstrip(), "part1.md": prose(100, 3)}
    for name, text in (chapters | {"cover.bin": "\0"}).items():
        (folder / name).write_text(text, "utf-8")
    wanted = chapters["part1.md"] + chapters["part2.txt"] + "\n" + chapters["part10.txt"]
    assert text_of(load_dataset(folder)) == wanted


def test_copies_and_links_are_read_once_but_by_a_run_of_revision_1(tmp_path):
    (folder := tmp_path / "book").mkdir()
    first, second = prose(200, 1), prose(200, 2)
    (folder / "1.txt").write_text(first, "utf-8")
    (folder / "2.txt").write_text(second, "utf-8")
    (folder / "3.txt").symlink_to("2.txt")
    (folder / "4.txt.gz").write_bytes(gzip.compress(first.replace("\n", "\r\n").rstrip().encode()))
    data = load_dataset(folder)
    assert text_of(data) == first + second
    earlier = load_again(dataclasses.replace(data.reading, revision=1), folder, None, 0.1)
    assert text_of(earlier) == first + second + second + first.rstrip()


def test_a_named_test_split_loses_its_copies_of_training_files(tmp_path):
    texts = {"train/a.txt": prose(200, 1), "test/b.txt": prose(200, 1), "test/c.txt": prose(50, 2)}
    for name, text in texts.items():
        (tmp_path / "wiki" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "wiki" / name).write_text(text, "utf-8")
    assert text_of(load_dataset(tmp_path / "wiki"), "test") == texts["test/c.txt"]


def test_a_text_that_unpacks_beyond_the_limit_is_refused_by_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CORPUS_BYTES", 2**25)
    member = gzip.compress(prose(40_000).encode())
    assert len(load(tmp_path / "small.txt.gz", member * 8).train)
    with pytest.raises(UsageError, match=r"unpacks to about .*limit is 32"):
        load(tmp_path / "large.txt.gz", member * 300 + b"reading up to here would find damage")


def test_files_that_name_their_splits_keep_them(tmp_path):
    (folder := tmp_path / "wiki").mkdir()
    texts = {"train": prose(200, 1), "valid": prose(50, 2), "test": prose(50, 3)}
    for role, text in texts.items():
        (folder / f"wiki.{role}.txt").write_text(text, "utf-8")
    data = load_dataset(folder)
    assert [text_of(data, role) for role in ("train", "validation", "test")] == list(texts.values())


def test_ids_are_cached_until_the_text_changes_or_the_cache_is_damaged(tmp_path, cache, monkeypatch):
    path = tmp_path / "story.txt"
    load(path, STORY)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_chunks", lambda *arguments: pytest.fail("the text was read again"))
        assert text_of(load_dataset(path, context=5)) == STORY
    stored = max(cache.parent.rglob("*.data"), key=lambda file: file.stat().st_size)
    stored.write_bytes(stored.read_bytes()[::-1])
    assert text_of(load_dataset(path, context=8)) == STORY
    assert text_of(load(path, STORY[::-1])) == STORY[::-1]


def test_another_texts_unknown_characters_are_left_out_only_on_request(tmp_path):
    run = trained_on(load(tmp_path / "story.txt", STORY))
    (tmp_path / "other.txt").write_text("the 猫 cat\n", "utf-8")
    other = data_to_score(run, tmp_path / "other.txt", skip_unreadable=True)
    assert text_of(other, "test") == "the  cat\n"
    with pytest.raises(UsageError, match=r"U\+732B.*--skip-unreadable"):
        data_to_score(run, tmp_path / "other.txt")


@pytest.mark.parametrize("context", [1, 8, 200])
def test_passages_that_a_run_was_trained_on_are_not_scored(context, tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "_BLOCK", 256)
    story = prose(4000)
    data = load(tmp_path / "story.txt", story, context=context)

    def scored(text):
        (tmp_path / "other.txt").write_text(text, "utf-8")
        return text_of(data_to_score(trained_on(data), tmp_path / "other.txt"), "test")

    lines = story.splitlines(keepends=True)
    left = scored("".join(lines[:400] + lines[401:]))
    start, end = text_of(data, "validation"), text_of(data, "test")
    assert left in {
        start[:stop] + end[skip:] for stop in range(len(start) - 128, len(start) + 1) for skip in range(129)
    }
    assert scored(prose(400, 1)) == prose(400, 1)
    with pytest.raises(UsageError, match=r"trained on all of other\.txt"):
        scored(story[5000:5300])


@pytest.mark.parametrize("context", [1, 7, 200])
def test_every_short_excerpt_is_left_out_when_the_text_of_training_is_gone(context, tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "_BLOCK", 256)
    rng = np.random.default_rng(context)
    ids = rng.integers(0, 100, 40_000)
    ids[-1] = 199
    run = trained_on(Dataset.from_arrays(ids, context=context))  # 3,600 to 36,000 are trained on
    for _ in range(20):
        new = rng.integers(100, 200, 1000)
        start, place = rng.integers(3600, 35_800), rng.integers(0, 800)
        new[place : place + 127] = ids[start : start + 127]
        np.save(tmp_path / "new.npy", new)
        left = ids_of(data_to_score(run, tmp_path / "new.npy").test)
        assert min(left) >= 100
        assert len(left) >= 1000 - 3 * 64


def test_a_text_that_is_split_anew_is_scored_only_on_unseen_passages(tmp_path):
    story = prose(4000)
    data = load(tmp_path / "story.txt", story)
    anew = load_dataset(tmp_path / "story.txt", context=8, test_fraction=0.5)
    left = text_of(data_to_score(trained_on(data), dataset=anew), "test")
    assert text_of(data, "test").endswith(left)
    assert len(left) >= len(text_of(data, "test")) - 64


def test_a_run_without_hashes_needs_its_text_or_the_word_that_the_other_is_new(tmp_path):
    run = dataclasses.replace(trained_on(load(tmp_path / "story.txt", STORY)), seen=None)
    (tmp_path / "other.txt").write_text(STORY[len(STORY) // 2 :][:300], "utf-8")
    with pytest.raises(UsageError, match="trained on all of"):
        data_to_score(run, tmp_path / "other.txt")
    (tmp_path / "story.txt").unlink()
    (tmp_path / "other.txt").write_text(prose(400, 1), "utf-8")
    with pytest.raises(UsageError, match=r"has changed or is gone.*--group-column none"):
        data_to_score(run, tmp_path / "other.txt")
    assert text_of(data_to_score(run, tmp_path / "other.txt", group_column="none"), "test") == prose(400, 1)


def test_token_ids_come_from_arrays_and_from_files(tmp_path):
    ids = np.random.default_rng(0).integers(0, 300, 500).astype(np.uint16)
    np.save(tmp_path / "ids.npy", ids)
    np.savez(tmp_path / "ids.npz", train=ids[45:450], val=ids[:45], test=ids[450:])
    data = Dataset.from_arrays(ids)
    assert ids_of(data.validation) + ids_of(data.train) + ids_of(data.test) == ids.tolist()
    assert {load_dataset(tmp_path / name).fingerprint for name in ("ids.npy", "ids.npz")} == {data.fingerprint}


@pytest.mark.parametrize(
    ("ids", "message"),
    [(np.arange(-1, 99), "the id -1"), (np.ones(99), "whole numbers"), (np.arange(99) << 20, "ids run from 0 to")],
)
def test_bad_ids_are_refused(ids, message, tmp_path):
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(UsageError, match=message):
        load_dataset(tmp_path / "ids.npy", context=8)


@pytest.mark.parametrize("story", [STORY, STORY.replace(" ", "")], ids=["spaces", "no spaces"])
@pytest.mark.parametrize("kind", ["bytes", "words", "characters", "prepended", "triples"])
def test_a_text_in_pieces_gets_the_tokenizers_own_ids(kind, story, tmp_path, monkeypatch):
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json", kind)
    monkeypatch.setattr(reader, "_CHUNK", 101)
    monkeypatch.setattr(vocabulary, "_PIECE", 150)
    monkeypatch.setattr(vocabulary, "_MARGIN", 40)
    monkeypatch.setattr(vocabulary, "_BATCH", 3)
    data = load(tmp_path / "story.txt", story, tokenizer=str(tmp_path / "tokenizer.json"))
    assert ids_of(data.validation) + ids_of(data.train) + ids_of(data.test) == tokenizer.encode(story).ids
    (tmp_path / "tokenizer.json").unlink()
    assert data_to_score(trained_on(data)).fingerprint == data.fingerprint


@pytest.mark.parametrize("kind", ["characters", "prepended"])
def test_a_tokenizer_drops_no_letters_but_for_a_run_of_revision_1(kind, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json", kind)
    options = {"tokenizer": str(tmp_path / "tokenizer.json")}
    schema = load(tmp_path / "story.txt", STORY, **options).reading
    with pytest.raises(UsageError, match=r"no token for 'λ' \(U\+03BB\).*--tokenizer"):
        load(tmp_path / "story.txt", STORY + "the λ", **options)
    earlier = load_again(dataclasses.replace(schema, revision=1), tmp_path / "story.txt", None, 0.1)
    assert ids_of(earlier.test)[-5:] == tokenizer.encode(STORY + "the λ").ids[-5:]


def test_a_text_that_becomes_unknown_tokens_is_refused(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json", "words")
    options = {"tokenizer": str(tmp_path / "tokenizer.json")}
    assert len(load(tmp_path / "story.txt", STORY + "λ", **options).train)
    with pytest.raises(UsageError, match=r"unknown token.*--tokenizer"):
        load(tmp_path / "story.txt", "λέξη " * 200, **options)


@pytest.mark.parametrize(("kind", "rest"), [("bytes", " 猫 sees 🐈"), ("words", " sees a naïve bird")])
def test_streamed_text_has_whole_characters_and_its_spaces(kind, rest, tmp_path):
    subwords = vocabulary.Subwords(write_tokenizer(tmp_path / "tokenizer.json", kind).to_str())
    prompt = subwords.encode_prompt("the dog")
    pieces = list(subwords.decode_after(prompt, subwords.encode_prompt("the dog" + rest)[len(prompt) :]))
    assert "".join(pieces) == rest
    assert len(pieces) > 3


@pytest.mark.parametrize(
    ("kind", "character"), [("words", "猫"), ("characters", "猫"), ("prepended", "猫"), ("bytes", "\udce9")]
)
def test_a_tokenizer_does_not_swallow_a_prompts_unknown_characters(kind, character, tmp_path):
    subwords = vocabulary.Subwords(write_tokenizer(tmp_path / "tokenizer.json", kind).to_str())
    with pytest.raises(UsageError, match=f"U\\+{ord(character):04X}"):
        subwords.encode_prompt(f"the {character} runs")


def test_shakespeare_is_downloaded_once_and_a_local_copy_is_held_to_its_checksum(tmp_path, monkeypatch):
    (folder := tmp_path / "data/shakespeare").mkdir(parents=True)
    (folder / "input.txt").write_bytes(STORY.encode())
    with pytest.raises(UsageError, match="another checksum"):
        load_dataset("shakespeare", data_dir=folder.parent)

    host = Host(folder)
    source = DATASETS["shakespeare"]
    served = dataclasses.replace(source, load=dataclasses.replace(source.load, files=host.files))
    monkeypatch.setitem(DATASETS, "shakespeare", served)
    monkeypatch.setattr(published, "SHAKESPEARE_FILE", host.files[0])
    try:
        assert text_of(load_dataset("shakespeare")) == STORY
    finally:
        host.close()
    assert text_of(load_dataset("shakespeare")) == STORY
    (folder / "input.txt").write_bytes(STORY.replace("\n", "\r\n").encode())
    assert text_of(load_dataset("shakespeare", data_dir=folder.parent)) == STORY


@pytest.mark.full_data
def test_shakespeares_test_split_is_nanogpts(full_data_dir):
    data = load_dataset("shakespeare", data_dir=full_data_dir)
    assert hashlib.sha256(text_of(data).encode()).hexdigest() == published.SHAKESPEARE_FILE.sha256
    assert len(text_of(data, "validation", "train")) == 1_003_854
    assert data.class_names == DATASETS["shakespeare"].class_names
