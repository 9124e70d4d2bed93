"""Programs and commands written for a release keep working. If a test here fails, fix the code, not the record."""

import typing

import pytest

import rpe_jax
import rpe_jax.data
import rpe_jax.training
from tests.releases import interface
from tests.releases.stored import RELEASES, read_record

each_release = pytest.mark.parametrize("release", RELEASES)


def stored(release, part):
    return read_record(release, "interface.json")[part]


@each_release
def test_names_and_signatures_stay(release):
    assert interface.broken_names(stored(release, "names")) == []


@each_release
def test_table_entries_stay(release):
    today = interface.describe_tables()
    for kind, names in stored(release, "tables").items():
        assert set(names) <= set(today[kind])


@each_release
def test_flags_and_their_choices_stay(release):
    for command, flags in stored(release, "commands").items():
        assert interface.broken_flags(flags, interface.describe_flags(command)) == [], command


class LongerScores(typing.NamedTuple):
    loss: float
    accuracy: float
    examples: int
    more: int = 0


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda patch: patch.delattr(rpe_jax.data, "Split"), "rpe_jax.data:Split is gone"),
        (lambda patch: patch.setattr(rpe_jax, "__all__", []), "rpe_jax:chain: 'in __all__' no longer holds"),
        (lambda patch: patch.delattr(rpe_jax.Positions, "first"), "rpe_jax:Positions.first is gone"),
        (lambda patch: patch.setattr(rpe_jax.Encoding, "hooks", lambda self: None), "hooks: it must now be called"),
        (lambda patch: patch.setattr(rpe_jax, "encoding", lambda name: None), "rpe_jax:encoding: spec is gone"),
        (lambda patch: patch.setattr(rpe_jax, "UsageError", OSError), "ValueError is gone from 'caught as'"),
        (lambda patch: patch.setattr(rpe_jax.data, "DATASETS", {}), "mnist is gone from 'entries'"),
        (lambda patch: patch.setattr(rpe_jax.training, "Scores", LongerScores), "Scores: 'fields' no longer holds"),
    ],
)
def test_damage_to_the_library_is_noticed(monkeypatch, damage, fault):
    damage(monkeypatch)
    assert fault in "\n".join(interface.broken_names(stored("b6f4a98", "names")))


@pytest.mark.parametrize(
    ("today", "faults"),
    [
        (lambda a, b=1, c=0, *, y=3, x=2, **rest: None, []),
        (lambda a=0, b=1, x=2, **options: None, []),
        (lambda a, b=1, **options: None, ["x is gone"]),
        (lambda a, b=1, *, x=2: None, ["**options is gone"]),
        (lambda a, c=0, b=1, *, x=2, **options: None, ["b has moved"]),
        (lambda a, *, b=1, x=2, **options: None, ["b is now passed only by keyword"]),
        (lambda a, /, b=1, *, x=2, **options: None, ["a is now passed only by position"]),
        (lambda a, b=1, *, x, **options: None, ["x has lost its default"]),
        (lambda a, b=1, *, x=2, y, **options: None, ["y is new and required"]),
    ],
)
def test_a_signature_may_only_grow(today, faults):
    old = interface.describe_parameters(lambda a, b=1, *, x=2, **options: None)
    assert interface.broken_parameters(old, interface.describe_parameters(today)) == faults


@pytest.mark.parametrize(
    ("old", "faults"),
    [
        ({"--format": ["csv"], "--baseline": ["rope"], "--no-json": "nothing"}, []),
        ({"--colour": "nothing"}, ["--colour is gone"]),
        ({"--format": ["csv", "xlsx"]}, ["--format no longer takes xlsx"]),
        ({"--baseline": "values"}, ["--baseline took values, and takes one value"]),
    ],
)
def test_flags_may_only_grow(old, faults):
    assert interface.broken_flags(old, interface.describe_flags("report")) == faults
