import dataclasses
import importlib
import re
import shlex

import pytest

from rpe_jax.cli import COMMANDS, entry, main, train
from rpe_jax.cli.help import GROUPS
from rpe_jax.training import ExperimentConfig, make_plan


def arguments_of(command):
    return getattr(importlib.import_module(f"rpe_jax.cli.{COMMANDS[command][0]}"), f"{command.title()}Arguments")


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")

    def printed(command):
        assert main([command, "--help"]) == 0
        return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)

    return printed


@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_parses_and_no_default_is_none(command, help_of):
    text = help_of(command)
    program, named, *words = shlex.split(re.search(r"Example: (.*)", text)[1])
    assert (program, named) == ("rpe-jax", command)
    assert isinstance(entry._parse(command, arguments_of(command), words, {}), arguments_of(command))
    assert "default: None" not in text


def test_the_groups_hold_every_flag_of_train_and_nothing_unknown():
    grouped = [name for names in GROUPS.values() for name in names.split()]
    known = {field.name for command in COMMANDS for field in dataclasses.fields(arguments_of(command))}
    assert len(grouped) == len(set(grouped))
    assert {field.name for field in dataclasses.fields(train.TrainArguments)} <= set(grouped) <= known


def test_the_defaults_shown_are_those_of_a_run(tiny, help_of):
    plan = make_plan(ExperimentConfig(), dataclasses.replace(tiny.dataset, name="other"))
    text = help_of("train")
    assert re.search(r"--data STR.*--encoding STR.*--embed-dim", text, re.DOTALL)
    assert f"Transformer blocks. (default: {plan.model.depth})" in text
    assert f"Channels in a token. (default: {plan.model.embed_dim} on mnist" in text
