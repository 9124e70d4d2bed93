import json

from rpe_jax.cli import main

QUICK = ["--skip", "gradients", "jit", "vmap", "per-example", "bfloat16"]


def test_a_correct_encoding_exits_with_0_at_the_given_sizes(capsys):
    assert main(["check", "rope", "--num-heads", "6", "--kv-heads", "2", "--grid", "9", "--json", *QUICK]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["encoding"], report["passed"]) == ("rope", True)
    assert report["dims"] == {"num_heads": 6, "head_dim": 16, "coords": 1, "width": 96, "kv_heads": 2, "grid": [9]}
    norms = next(check for check in report["checks"] if check["name"] == "norms")
    assert norms["status"] == "passed"
    assert 0 < norms["measured"] < norms["tolerance"]


def test_a_faulty_encoding_exits_with_1(capsys):
    assert main(["check", "tests.testing.planted:MixedLayouts", *QUICK]) == 1
    assert "FAILED   norms" in capsys.readouterr().out


def test_bad_usage_exits_with_2(capsys):
    assert main(["check", "caley"]) == 2
    assert main(["check", "cayley", "--head-dim", "7"]) == 2
    captured = capsys.readouterr()
    assert not captured.out
    assert "Did you mean 'cayley'" in captured.err
    assert "is odd" in captured.err
