"""Made-up texts, and tokenizers that are trained on them."""

import numpy as np

WORDS = ["the", "cat", "dog", "sees", "a", "café", "naïve", "bird,", "and", "runs."]


def prose(words, seed=0):
    chosen = np.random.default_rng(seed).choice(WORDS, (words // 5, 5))
    return "".join(" ".join(line) + "\n" for line in chosen)


def write_tokenizer(path, kind="bytes"):
    """Save a tokenizer of bytes as GPT-2's, of words with a mark for the space as Llama's, or of plain characters.

    "prepended" marks the start of a text as Llama 2's does, and "triples" cuts a text every three characters.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>" if kind == "words" else None))
    alphabet = []
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    if kind == "words":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
    if kind == "prepended":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind == "triples":
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("[^ ]{1,3}"), "isolated")
    size = len(alphabet) + 40
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=["<unk>"], show_progress=False
    )
    tokenizer.train_from_iterator([prose(500)], trainer)
    tokenizer.save(str(path))
    return tokenizer
