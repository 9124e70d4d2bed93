import json
import math
import re

import pytest

import rpe_jax
from rpe_jax import Dims, UsageError, check_encoding
from rpe_jax.testing import Check, Report
from rpe_jax.testing.checker import CHECKS
from tests.testing import planted

# Each of these compiles a program of its own, so a test runs only those that it is about.
COSTLY = {"basis", "fold", "gradients", "jit", "vmap", "per-example", "sharding", "bfloat16"}
DIMS = Dims(4, 16, 2)
FAULTS = [
    (planted.WrongOrder(), {"parameters": "skew.*P after the rotation", "fold": "P after the rotation"}),
    (planted.WrongOrder(scope="model"), {"translation": "P that mixes heads comes after the rotation"}),
    (planted.SlantedBasis(), {"basis": "not orthogonal", "norms": "not orthogonal"}),
    (planted.TransposedFold(), {"fold": "transpose"}),
    (planted.MixedLayouts(), {"norms": "mixed layouts", "translation": "mixed layouts"}),
    (planted.HalfAngles(), {"bfloat16": "held in bfloat16", "translation": "rounds to bfloat16"}),
    (planted.AnglesInInputDtype(), {"bfloat16": "held in bfloat16"}),
    (planted.HalfWaves(), {"bfloat16": "even when its inputs are float32"}),
    (planted.Widens(), {"bfloat16": "rotate returns float32"}),
    (planted.DeadParameter(), {"parameters": "^attention.spare is dead"}),
    (planted.StoppedGradient(), {"gradients": "attention.width is zero"}),
    (planted.HeadsForTokens(), {"shapes": "token and head axes are swapped"}),
    (planted.ReshapeForTranspose(), {"token-order": "tokens and heads are swapped", "key-cache": "other tokens"}),
    (planted.ReadsXTwice(), {"coordinates": "Coordinate 1 of 2 .* is ignored"}),
    (planted.ReadsTheSum(), {"coordinates": "only their sum"}),
    (planted.Centred(), {"key-cache": "Do not centre"}),
    (planted.FirstExampleOnly(), {"per-example": "what its positions give alone"}),
    (planted.UnshardedLoop(), {"sharding": "loop whose starting value"}),
    (planted.TransposedBias(), {"shapes": "queries and keys are transposed"}),
    (planted.ReshapedBias(), {"token-order": "queries and keys are swapped", "key-cache": "other tokens"}),
    (planted.BareNorm(), {"gradients": "query_positions, key_positions is NaN"}),
    (planted.FalseClaim(), {"translation": "declare relative = False"}),
    (planted.UsesNumPy(), {"jit": "TracerArrayConversionError at planted.py, line"}),
    (planted.DiffersWhenTraced(), {"jit": "must be pure"}),
    (planted.NeedsABatch(), {"vmap": "ValueError at planted.py"}),
    (planted.OnlyArrays(), {"shapes": "takes only plain arrays"}),
    (planted.OnlyPositions(), {"plain-positions": "as_positions"}),
    (planted.IntegerParameter(), {"init": "attention.mask is int32"}),
    (planted.Raises(), {"init": "KeyError at planted.py, line .*oops"}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("subject", "expected"), FAULTS, ids=[str(f).partition(":")[2] for f, _ in FAULTS])
def test_a_planted_fault_fails_only_the_checks_that_name_its_cause(subject, expected):
    report = check_encoding(subject, DIMS, skip=COSTLY - set(expected))
    assert {check.name for check in report.failures} == set(expected), report
    assert not report
    for name, cause in expected.items():
        with pytest.raises(AssertionError, match=name):
            report.raise_if_failed()
        assert re.search(cause, report[name].message), report[name]


@pytest.mark.slow
@pytest.mark.parametrize("subject", [planted.HandRope(), planted.Gaussian(), planted.Waves()], ids=str)
def test_a_correct_class_passes_at_several_seeds(subject):
    check_encoding(subject, DIMS).raise_if_failed()
    for seed in (1, 2):
        check_encoding(subject, DIMS, seed=seed, skip=COSTLY).raise_if_failed()


@pytest.mark.parametrize(
    ("spec", "dims"),
    [
        ("rope(wavelengths=(0.0001,0.01))", DIMS),
        ("rope(wavelengths=(1e6,1e7))", DIMS),
        ("rope(scaling=yarn,factor=4,trained_length=64)+alibi(causal=true)", Dims(6, 8, 1, kv_heads=3)),
        ("cayley(scope=model)", Dims(3, 6, 3)),
        ("learned+relative-bias", Dims(2, 4, grid=(1, 2))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusual_but_correct_settings_raise_no_alarm(spec, dims):
    check_encoding(spec, dims, seed=3, skip=COSTLY - {"bfloat16"}).raise_if_failed()


def test_an_encoding_that_refuses_two_coordinates_is_checked_with_one():
    report = check_encoding(planted.OnALine(), skip=COSTLY)
    assert (report.passed, report.dims.coords) == (True, 1)


def test_after_a_failure_to_start_the_rest_is_skipped_with_the_reason():
    report = check_encoding(planted.Raises())
    assert [check.name for check in report.checks] == list(CHECKS)
    assert {(check.status, check.message) for check in report.checks[1:]} == {("skipped", "Fix init first.")}
    assert "FAILED   init" in str(report)
    assert str(report).endswith(f"0 passed, 1 failed, {len(CHECKS) - 1} skipped")


def test_a_figure_that_is_not_finite_is_null_in_json():
    check = Check(name="norms", status="failed", message="", measured=math.nan, tolerance=0.1)
    found = Report(encoding="x", dims=Dims(1, 2, grid=(3,)), seed=0, checks=(check,)).to_dict()
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert (found["passed"], found["checks"][0]["measured"]) == (False, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"skip": ["norm"]}, "Did you mean 'norms'"),
        ({"seed": -1}, "seed must be"),
        ({"dims": (4, 16)}, "must be a Dims"),
        ({"dims": Dims(4, 7)}, "head width 7 is odd"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        rpe_jax.check_encoding("rope", **arguments)
