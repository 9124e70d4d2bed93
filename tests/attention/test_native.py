"""The CPU kernel: against the oracle, under JAX's transformations, and without a compiler or a sound cache."""

import functools
import os
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import rpe_jax
from rpe_jax import Dims, Positions, UsageError
from rpe_jax.functional.attention.native import backend, build
from tests.attention.oracle import assert_same, expected_results, ours, problem, results
from tests.attention.test_radius import assert_sees, clouds
from tests.attention.test_sharded import AxisType, in_shard_map, mesh_of
from tests.encodings.hooks import assert_close, normal, random_params
from tests.training.runs import python

NONE = rpe_jax.encoding("none")
REAL = np.random.default_rng(0).random((2, 203)) < 0.8
SEGMENTS = np.sort(np.random.default_rng(0).integers(3, size=(2, 203)))
# name: (queries, keys, key heads, options). No block of rows and no tile of keys divides them.
CASES = {
    "all pairs": (203, None, 4, {}),
    "one token": (1, None, 1, {}),
    "padding": (203, None, 2, {"mask": REAL & np.array([[True], [False]])}),
    "causal": (131, 203, 1, {"causal": True}),
    "more queries than keys": (75, 9, 2, {"causal": True}),
    "window": (203, None, 2, {"window": 70, "softcap": 0.9}),
    "decoding": (2, 203, 2, {"causal": True, "query_offset": 150, "window": 120, "mask": REAL}),
    "one query": (1, 203, 2, {"causal": True, "query_offset": 170, "mask": REAL}),
    "radius": (131, 203, 2, {"radius": 0.6, "prefix": 2}),
    "all": (
        203,
        None,
        2,
        {"mask": REAL, "causal": True, "window": 150, "segments": SEGMENTS, "radius": 1.2, "softcap": 30.0}
        | {"scale": 0.6, "prefix": 1},
    ),
}


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    """Queries are then split unevenly, whatever cores the machine has."""
    monkeypatch.setattr(backend, "spare_cores", lambda: 3)
    monkeypatch.setattr("rpe_jax.functional.attention.native.arguments._LEAST_WORK_FOR_THREADS", 0)


def by_kernel(function, arrays):
    """`results`, of a program in which the kernel computes both the value and the gradient."""

    def jit(gradient):
        lowered = jax.jit(gradient).lower(arrays)
        assert build.kernel().missing is None
        assert build.kernel().backward in lowered.as_text()
        return lowered.compile()

    return results(function, arrays, jit)


@functools.cache
def case(name):
    """The positions are constants here, since their gradient comes from the tiles."""
    queries, keys, kv_heads, options = CASES[name]
    arrays = problem(queries, keys, kv_heads) | {"sinks": normal(4)}
    places = {name: arrays.pop(name) for name in ("positions", "key_positions") if name in arrays}
    wide = {name: np.float64(values) for name, values in places.items()}
    return arrays, options | places, expected_results(arrays, **options, **wide)


def assert_equals_oracle(name):
    arrays, options, expected = case(name)
    assert_same(by_kernel(functools.partial(ours, **options), arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_oracle(name):
    assert_equals_oracle(name)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-mavx2 -mfma", "-msse2"])
def test_builds_for_narrower_vectors_equal_the_oracle(flags, monkeypatch):
    if "avx2" not in subprocess.getoutput("c++ -march=native -dM -E -x c++ /dev/null").lower():
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("RPE_JAX_CXXFLAGS", flags)
    for name in "all", "decoding", "radius":
        assert_equals_oracle(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "head_dim", "coords"),
    [
        ("distance(gaussians=19,reach=3)", 5, 3),
        ("cayley(scope=shared,layout=half)+distance", 24, 2),
        ("rope(scaling=yarn,factor=4,trained_length=9,rotary_offset=6,rotary_dim=16,learned=true)", 80, 1),
        ("reflection(turn_prefix=false)+alibi", 130, 1),
    ],
)
def test_each_encoding_equals_its_own_hooks_in_float64(spec, head_dim, coords):
    enc = rpe_jax.encoding(spec)
    arrays = {name: normal(2, 77, heads, head_dim, seed=ord(name)) for name, heads in (("q", 6), ("k", 2), ("v", 2))}
    arrays["params"] = random_params(enc.init_attention, Dims(6, head_dim, coords, kv_heads=2))
    attend = functools.partial(enc.attend, positions=Positions(2 * normal(77, coords), prefix=1), return_lse=True)
    with jax.enable_x64():
        expected = results(attend, jax.tree.map(np.float64, arrays))
    assert_same(by_kernel(attend, arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("coords", [1, 3, 5])
def test_every_neighbour_is_seen_once(coords):
    points = clouds(coords)
    real = np.random.default_rng(0).random(points.shape[:2]) < 0.9
    points = np.where(real[..., None], points, np.float32(np.nan))
    zeros = np.zeros((*real.shape, 1, 1), np.float32)
    one_hot = zeros + np.eye(real.shape[1], dtype=np.float32)[None, :, None]
    attend = jax.jit(functools.partial(NONE.attend, {}, zeros, zeros, one_hot, mask=real, implementation="native"))
    distances = np.stack([cdist(each, each) for each in points])
    for radius in 0.0, 1.0, 2**0.5, 1e7, np.inf:
        assert_sees(attend(points, radius=radius)[:, :, 0], distances <= radius)


def test_far_angles_and_wide_caps_keep_their_accuracy():
    enc = rpe_jax.encoding("rope")
    arguments = enc.init_attention(jax.random.key(0), Dims(2, 16)), *normal(3, 40, 2, 16), 4e6 + np.arange(40)
    attend = functools.partial(enc.attend, *arguments, softcap=1e6)
    assert_close(attend(implementation="native"), attend(implementation="plain"))


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [7, 64])
def test_bfloat16_errs_only_by_rounding(head_dim):
    half = {name: jnp.asarray(normal(2, 131, 2, head_dim, seed=ord(name)), jnp.bfloat16) for name in "qkv"}
    attend = functools.partial(NONE.attend, {}, positions=np.arange(131), causal=True, return_lse=True)
    expected = results(functools.partial(attend, implementation="plain"), jax.tree.map(np.float32, half))
    for own, theirs in zip(*map(jax.tree.leaves, (by_kernel(attend, half), expected)), strict=True):
        assert np.linalg.norm(np.float32(own) - theirs) < 0.01 * np.linalg.norm(theirs)


@pytest.mark.slow
def test_results_repeat_bit_for_bit():
    arrays, options, _ = case("all pairs")
    gradient = jax.jit(jax.grad(lambda arrays: jnp.sin(ours(**arrays, **options)[0]).sum()))
    assert len({b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(gradient(arrays))) for _ in range(30)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum()),
        lambda f: jax.grad(lambda x: jax.lax.map(f, jnp.stack([x, 2 * x])).sum()),
    ],
    ids=["fwd", "fwd-rev", "rev-rev", "checkpoint", "vmap", "scan"],
)
def test_it_takes_every_transformation(transform):
    arrays = problem(9)

    def loss(implementation, x):
        moved = {"q": x[0] * arrays["q"], "v": x[1] * arrays["v"]}
        moved["params"] = jax.tree.map(lambda leaf: x[2] * leaf, arrays["params"])
        return sum(jnp.sin(each).sum() for each in ours(**arrays | moved, causal=True, implementation=implementation))

    x = np.float32([1, 0.5, 0.3])
    assert_same(*(jax.jit(transform(functools.partial(loss, name)))(x) for name in ("native", "plain")))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"batch": "x", "heads": "y", "kv_heads": "y"}, {"heads": ("x", "y")}], ids=str)
def test_each_shard_has_its_own_heads_parameters(axes):
    arrays, options, expected = case("window")
    options = dict(options)
    positions = options.pop("positions")
    mapped = in_shard_map(functools.partial(ours, **options), mesh_of(AxisType.Auto, x=2, y=2), axes)
    assert_same(by_kernel(functools.partial(mapped, positions=positions), arrays), expected)


@pytest.mark.slow
def test_exported_programs_and_other_platforms_get_plain_jax():
    arrays, options, expected = case("causal")

    def exported(gradient):
        traced = jax.jit(gradient).trace(arrays)
        assert "rpe_jax_attention" not in traced.lower(lowering_platforms=("cuda",)).as_text()
        program = jax.export.export(jax.jit(gradient))(arrays)
        assert "rpe_jax_attention" not in program.mlir_module()
        return program.call

    assert_same(results(functools.partial(ours, **options), arrays, exported), expected)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("t5", {}, "no bias but one alibi"),
        ("none", {"mask_fn": lambda i, j: i > j}, "no mask_fn"),
        ("none", {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}, "no dropout"),
    ],
)
def test_a_call_that_it_cannot_serve_says_why(spec, options, message):
    enc = rpe_jax.encoding(spec)
    arguments = random_params(enc.init_attention, Dims(2, 4)), *normal(3, 5, 2, 4), np.arange(5)
    with pytest.raises(UsageError, match=message):
        enc.attend(*arguments, implementation="native", **options)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-c++", "needs a C.. compiler.* Install g"),
        ("false", "could not be compiled"),
        ('g++ "', "could not be built.*quotation"),
        ("", "is switched off"),
    ],
)
def test_without_a_compiler_the_default_goes_on_and_a_request_says_what_is_missing(compiler, message, monkeypatch):
    attend = functools.partial(NONE.attend, {}, *normal(3, 5, 2, 4), np.arange(5))
    expected = attend(implementation="native")
    monkeypatch.setenv("CXX", compiler)
    assert_close(attend(), expected)
    with pytest.raises(UsageError, match=message):
        attend(implementation="native")


CALL = """
import numpy as np, rpe_jax
x = np.ones((3, 1, 2), "float32")
print(rpe_jax.encoding("none").attend({}, x, x, x, np.arange(3), implementation="native").sum())
"""


@pytest.mark.slow
def test_two_processes_at_once_mend_a_damaged_cache_and_one_that_cannot_be_written_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("RPE_JAX_CXXFLAGS", "-O0")

    def assert_calls_work(count):
        with python("-c", CALL) as first, python("-c", CALL if count > 1 else "print(6.0)") as second:
            for output, errors in [child.communicate(timeout=600) for child in (first, second)]:
                assert output.strip() == "6.0", errors

    monkeypatch.setenv("RPE_JAX_CACHE_DIR", str(tmp_path))
    assert_calls_work(2)
    for library in (tmp_path / "native").iterdir():
        whole = library.read_bytes()
        library.write_bytes(whole[: len(whole) // 2])
    assert_calls_work(1)
    assert any(library.stat().st_size == len(whole) for library in (tmp_path / "native").iterdir())
    shutil.rmtree(tmp_path / "native")
    (tmp_path / "native").write_text("in the way")
    assert_calls_work(1)


def test_another_cpu_gets_another_library(monkeypatch):
    keys = set()
    for macros in "#define __AVX2__ 1", "#define __AVX512F__ 1":
        monkeypatch.setattr(build, "_run", lambda *command, macros=macros: macros)
        keys.add(build._key(["c++", "-march=native", "include"]))
    assert len(keys) == 2


@pytest.mark.slow
def test_the_sanitizers_find_nothing():
    runtimes = [subprocess.getoutput(f"c++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    if not os.path.isabs(runtimes[0]):  # noqa: PTH117
        pytest.skip("the compiler has no sanitizers")
    environment = {
        "RPE_JAX_CXXFLAGS": "-march=native -O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with python("-m", "tests.attention.odd_sizes") as child:
            output, errors = child.communicate(timeout=900)
    assert child.returncode == 0, errors
    assert "every size is finite" in output
