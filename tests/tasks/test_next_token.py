"""A language model goes through every command."""

import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats
from flax import nnx

from rpe_jax.cli import main
from rpe_jax.data import Dataset
from rpe_jax.engine import devices
from rpe_jax.training import ExperimentConfig, evaluate_run, generate, load_model, run_experiment
from tests.data.text.samples import prose, write_tokenizer
from tests.nn.language import oracle
from tests.nn.oracle import named
from tests.releases.stored import printed
from tests.training.runs import outcome, stopping_at

STORY = prose(500) + "Z\x1b\n"  # only the test split has these characters
CHARACTERS = sorted(set(STORY))
TEST_IDS = np.array([CHARACTERS.index(character) for character in STORY[int(0.9 * len(STORY)) :]])
SMALL = {"context": 8, "embed_dim": 16, "num_heads": 2, "depth": 1, "mlp_ratio": 1.0, "batch_size": 24}
SMALL |= {"optimizer": "adamw", "learning_rate": 0.03, "max_steps": 30}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SMALL.items())


def run(command):
    return json.loads(printed(f"{command} --json"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    (folder / "story.txt").write_text(STORY, "utf-8")
    run(f"train --data {folder}/story.txt --encoding rope {FLAGS} --out {folder}/run")
    return folder


@pytest.fixture(autouse=True)
def beside_a_run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "own"))


def slow_losses(context, **options):
    model = load_model("run")
    return oracle.losses(named(nnx.state(model)), model.config, TEST_IDS, context, **options)


@pytest.mark.parametrize(
    ("options", "micro_batch", "changes"),
    [
        ({}, 600, {}),
        ({"devices": 3}, 24, {}),
        pytest.param(
            {"context": 27, "scaling": "linear", "devices": 2}, 27, {"slowed": 27 / 8}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_metrics_equal_a_slow_float64_computation(options, micro_batch, changes, monkeypatch):
    monkeypatch.setattr(devices, "MICRO_BATCH_TOKENS", micro_batch)
    result = evaluate_run("run", **options)
    loss = slow_losses(options.get("context", 8), **changes).mean()
    assert result["test_tokens"] == len(TEST_IDS) - 1
    assert result["test_metrics"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert result["test_metrics"]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert result["test_metrics"]["bits_per_token"] == pytest.approx(loss / math.log(2), rel=1e-5)
    assert loss < result["baseline_metrics"]["loss"] < math.inf


@pytest.mark.slow
def test_the_training_loss_is_the_mean_over_tokens_on_any_devices(monkeypatch):
    """One batch holds the whole text, whose last window is partly padding. The rate is too small to move a weight."""
    monkeypatch.setattr(devices, "MICRO_BATCH_TOKENS", 16)
    data = Dataset.from_arrays(TEST_IDS[:130], context=8, validation_fraction=0)
    options = SMALL | {"batch_size": len(data.train), "max_steps": 1, "learning_rate": 1e-12}
    run_experiment(ExperimentConfig(**options, encoding="rope", devices=2, out="still"), dataset=data)
    model = load_model("still")
    weights = named(nnx.state(model))
    examples = data.train.kind.for_epoch(data.train.examples(), 0, 0)
    losses = []
    for inputs, targets in zip(np.asarray(examples.inputs), np.asarray(examples.targets), strict=True):
        logs = scipy.special.log_softmax(oracle.logits(weights, model.config, inputs), axis=1)
        losses += [-logs[place, target] for place, target in enumerate(targets) if target >= 0]
    assert len(losses) % 8
    assert json.loads(Path("still/metrics.jsonl").read_text())["train_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_resumed_run_ends_as_the_uninterrupted_one():
    config = ExperimentConfig(**SMALL, data="story.txt", encoding="rope", out="again")
    with stopping_at(14):
        run_experiment(config)
    assert 14 <= run_experiment(config)["resumed_from_step"] < 30
    again, whole = outcome("again"), outcome("run")
    np.testing.assert_equal(again, whole)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["vit", "fourier", "linear", "gla", "mamba"])
def test_no_model_beats_the_entropy_of_random_text_yet_each_learns_what_the_past_tells(architecture):
    """A random symbol, a gap, and the symbol's echo. In one window of eight, the symbol is before the window."""
    symbols = np.random.default_rng(0).integers(0, 4, 12_000)
    data = Dataset.from_arrays(np.stack([symbols, np.full_like(symbols, 8), symbols + 4], axis=1).ravel(), context=8)
    config = ExperimentConfig(**SMALL | {"max_steps": 150}, architecture=architecture, out="random")
    entropy = (1 + 1 / 8) * math.log(4) / 3
    without_the_past = 2 * math.log(4) / 3
    assert entropy - 0.005 < run_experiment(config, dataset=data)["test_loss"] < without_the_past - 0.1


def test_generation_streams_repeats_with_a_seed_and_needs_no_data():
    Path("story.txt").unlink()
    pieces = []
    result = generate("run", "the\r\n", tokens=30, seed=1, on_text=pieces.append)
    assert pieces == list(result["text"]) == [CHARACTERS[index] for index in result["ids"]]
    assert run("generate run 'the\n' --tokens 30 --seed 1")["text"] == result["text"]
    other = printed("generate run 'the\n' --tokens 30 --seed 2")
    assert other.startswith("the\n")
    assert other != f"the\n{result['text']}\n"


@pytest.mark.slow
def test_greedy_generation_equals_the_whole_pass_and_prints_no_control_character():
    model = load_model("run")
    weights = named(nnx.state(model))
    ids = [CHARACTERS.index(character) for character in "\x1bthe "]
    for _ in range(12):
        ids.append(oracle.logits(weights, model.config, ids)[-1].argmax())
    wanted = "".join(CHARACTERS[index] for index in ids[1:])
    assert printed("generate run '\x1bthe ' --tokens 12 --temperature 0 --context 20") == f"\\x1b{wanted}\n"


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer():
    tokenizer = write_tokenizer("tokenizer.json")
    result = run(f"train --data story.txt --tokenizer tokenizer.json {FLAGS} --out subwords")
    Path("tokenizer.json").unlink()
    assert run("evaluate subwords")["test_metrics"] == pytest.approx(result["test_metrics"])
    written = run("generate subwords 'the 猫' --tokens 20")
    assert written["text"] == tokenizer.decode(written["ids"], skip_special_tokens=False)


@pytest.mark.slow
def test_an_exported_file_gives_the_logits():
    record = run("export run --out model.jax --tokens 16 --scaling linear --platforms cpu")
    assert record["class_names"] == CHARACTERS
    ids = TEST_IDS[:32].reshape(2, 16).astype(np.int32)
    outputs = jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(ids)
    model = load_model("run")
    wanted = [oracle.logits(named(nnx.state(model)), model.config, row, slowed=2) for row in ids]
    np.testing.assert_allclose(outputs, wanted, atol=1e-4)


@pytest.mark.slow
def test_the_probes_sweep_the_context_and_never_show_the_future():
    result = run("probe run --scaling linear --radii 7 --neighbours 3")
    assert [(row["context"], row["scaling"]) for row in result["contexts"]] == [
        *((context, None) for context in (8, 16, 32, 64)),
        *((context, "linear") for context in (16, 32, 64)),
    ]
    at_trained = slow_losses(8)
    for name in ("unchanged", "translated", "radius 7", "context 8"):
        assert result["scores"][name] == pytest.approx(at_trained.mean(), rel=1e-4)
    for row in result["contexts"][1:]:
        context = row["context"]
        losses = slow_losses(context, slowed=context / 8 if row["scaling"] else 1)
        assert row["loss"] == pytest.approx(losses.mean(), rel=1e-4)
        stretches = [each.mean() for each in np.array_split(losses - at_trained, len(losses) // context)]
        low, high = scipy.stats.ttest_1samp(stretches, 0).confidence_interval()
        change = (losses - at_trained).mean()
        assert row["difference_interval"] == pytest.approx(change + np.array([-0.5, 0.5]) * (high - low), abs=1e-4)
    wanted = [[place, at_trained[place::8].mean()] for place in range(8)]
    np.testing.assert_allclose(result["contexts"][0]["loss_by_position"], wanted, atol=1e-4)

    assert all("future" in result["skipped"][name] for name in ("shuffled", "3 nearest"))
    assert result["uniform_attention_distance"] == pytest.approx([np.mean(np.arange(8) / 2)])
    assert {"contexts.png", "attention-maps.png", "logit-offsets.png"} <= set(result["pictures"])
    table = printed("probe run --no-pictures --sweep-examples 4 --contexts 16 64")
    assert "8 (trained)" in table
    assert "too short for a context of 64" in table


@pytest.mark.slow
def test_a_study_compares_the_contexts_and_a_table_goes_further_only_on_request():
    command = f"compare --data story.txt --encodings rope learned {FLAGS} --seeds 2 --workers 1 --no-timing --out study"
    study = run(f"{command} --probes")
    rope, learned = study["variants"]
    assert [row["context"] for row in rope["contexts"]] == [8, 16, 32, 64]
    assert learned["probes"]["context 8"]["difference_interval"] == pytest.approx(
        learned["seed_difference_interval"], abs=1e-4
    )
    assert "cannot go further" in learned["skipped_probes"]["context 16"]
    assert Path("study/report/contexts.png").read_bytes().startswith(b"\x89PNG")

    learned = run(f"{command} --probes --scaling linear")["variants"][1]
    assert learned["probes"]["context 64, linear scaling"]["pairs"] == 2
    stretched = [run(f"evaluate study/{each['run']} --context 64 --scaling linear") for each in learned["runs"]]
    assert learned["contexts"][-1]["mean"] == pytest.approx(np.mean([each["test_loss"] for each in stretched]))
    assert run("report study --metric perplexity")["variants"][0]["mean"] > rope["mean"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --architecture fnet", "fnet would see the tokens that it is to predict"),
        ("train --architecture elfatt", "elfatt would see the tokens that it is to predict"),
        ("train --architecture hybrid", "hybrid would see the tokens that it is to predict"),
        ("train --stem conv", "would see the future"),
        ("train --pool class", "would see the future"),
        ("train --attention-neighbours 3", "in its future"),
        ("train --preset reference", "is for images"),
        ("train --resolution 8", "applies to images"),
        ("train --class-weights balanced", "does not apply"),
        ("generate run the猫", "'猫' (U+732B)"),
        ("generate run --tokens 0", "tokens must be at least 1"),
        ("generate run --scaling ntk", "above the trained 8 tokens"),
        ("evaluate run --context 5000", "too short for a context of 5,000"),
        ("evaluate run --context 0", "at least 1"),
        ("evaluate run --resolution 8", "applies to images"),
        ("probe run --contexts 0", "at least 1"),
        ("probe run --contexts 4 --scaling ntk", "above the trained 8 tokens"),
        ("predict run story.txt", "generate"),
        ("compare --data story.txt --encodings rope --scaling ntk", "--probes"),
    ],
)
def test_a_mistake_gets_a_message_that_names_the_cause(command, message, capsys):
    words = command.split()
    if words[0] == "train":
        words += ["--data", "story.txt", "--out", "refused"]
    assert main(words) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
    assert not Path("refused/config.json").exists()


@pytest.mark.parametrize("command", ["generate", "evaluate --context 16", "probe --contexts 16"])
@pytest.mark.slow
def test_other_runs_have_no_context(command, tiny, capsys):
    name, *flags = command.split()
    if name == "probe":
        flags += ["--data-dir", str(tiny.data_dir), "--out", "probes"]
    assert main([name, str(tiny.finished), *flags]) == 2
    assert "text" in capsys.readouterr().err


def test_a_text_without_line_ends_is_continued_from_a_space():
    Path("line.txt").write_text(" ".join(STORY.split()), "utf-8")
    run(f"train --data line.txt --encoding rope {FLAGS} --out line")
    written = run("generate line --tokens 5")
    assert (written["prompt"], len(written["text"])) == (" ", 5)
    assert run("generate run --tokens 5")["prompt"] == "\n"
