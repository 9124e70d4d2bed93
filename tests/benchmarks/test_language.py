"""The benchmarks of text compare like with like. No test here depends on how fast anything is."""

import json

import numpy as np
import pytest

from benchmarks import corpus, language
from rpe_jax.cli.entry import run_command

pytestmark = pytest.mark.slow


def test_the_peer_has_our_size_but_for_the_biases(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    rows = language.measure(language.Arguments(context=8, batch_size=2, embed_dim=16, depth=1, rounds=2, repeats=1))
    ours, *_, peer = rows
    assert (ours["encoding"], peer["implementation"], peer["speed"]) == ("learned", "torch.compile", 1)
    biases = (2 + 4 + 4 + 1) * 16 + 16 + 65  # of the block, the last norm and the head
    assert ours["parameters"] == peer["parameters"] + biases + 16  # our table has a row for a class token
    assert ours["speed"] == np.median(np.divide(peer["train_rounds_ms"], ours["train_rounds_ms"]))


def test_a_corpus_is_written_read_and_trained_on(capsys):
    words = ["--megabytes", "1", "--steps", "1", "--depth", "1", "--json"]
    assert run_command("corpus", corpus.Arguments, corpus.run, words) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["megabytes"] == 1
    assert {"encoding_seconds", "opening_seconds", "fingerprint_seconds"} < row.keys()
    assert row["peak_bytes"] > 10**8
