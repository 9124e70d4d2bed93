"""However a batch is fed and cut up, training computes the same thing."""

import functools
import json
import os
import re
import socket

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from rpe_jax._cache import cache_folder
from rpe_jax._errors import UsageError
from rpe_jax.data import Augmentation, Preprocessing, Split
from rpe_jax.engine import devices
from rpe_jax.engine.batches import epoch_rows
from rpe_jax.engine.devices import make_mesh
from rpe_jax.engine.evaluator import Evaluator
from rpe_jax.engine.steps import Recipe
from rpe_jax.engine.trainer import PrefetchConfig, Trainer
from rpe_jax.nn import VisionTransformer
from rpe_jax.tasks.classification import Classification
from rpe_jax.training import join_hosts, use_compile_cache
from rpe_jax.training.run.checkpoints import saved_steps
from tests.data.files import examples
from tests.training.runs import TEST_EXAMPLES, python

SPLIT = Split(*examples(40, 0, (8, 12, 1))[:2])
PREPROCESSING = Preprocessing(mean=(128.0,), std=(70.0,))
BATCH = SPLIT.take(slice(10)).examples()
SGD = optax.sgd(0.3)
SIZES = {"img_size": (8, 12), "patch_size": 4, "in_channels": 1, "num_classes": 10, "embed_dim": 8, "num_heads": 2}


def build(**options):
    return VisionTransformer(**SIZES | options, depth=1, mlp_ratio=1, rngs=nnx.Rngs(0))


def trainer(model, augmentation, count=1, prefetch=None):
    task = Classification(names=tuple("0123456789"), label_smoothing=0.1)
    recipe = Recipe(task=task, optimizer=SGD, batch_size=10, preprocessing=PREPROCESSING, augmentation=augmentation)
    return Trainer(model, recipe, SPLIT, seed=0, mesh=make_mesh(count), prefetch=prefetch)


def noisy_trainer(count=1, prefetch=None):
    augmentation = Augmentation(crop_padding=1, flip=True, position_rescale=2, random_erasing=0.5, mixup=1, cutmix=1)
    return trainer(build(dropout=0.1, stochastic_depth=0.2), augmentation, count, prefetch)


def four_steps(trainer):
    metrics = np.array(list(trainer.run(epoch_rows(len(SPLIT), 10, seed=0, epoch=0), first=5)))
    return np.concatenate([metrics.ravel(), *map(np.ravel, jax.tree.leaves(trainer.params()))])


@functools.cache
def plain_steps():
    plain = noisy_trainer()
    assert tuple(plain.program.layout) == (1, 1, 10)
    return four_steps(plain)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_micro_batches_and_padding_on_four_devices(monkeypatch):
    expected = plain_steps()
    monkeypatch.setattr(devices, "MICRO_BATCH_TOKENS", 6)
    cut = noisy_trainer(4)
    assert cut.program.layout.micro_batches > 1
    assert cut.program.layout.slots > 10
    np.testing.assert_allclose(four_steps(cut), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_resident_data_and_many_steps_a_dispatch():
    fed = noisy_trainer(prefetch=PrefetchConfig(resident=True, steps=2, ahead=64))
    assert isinstance(fed.data.inputs, jax.Array)
    np.testing.assert_allclose(four_steps(fed), plain_steps(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_one_cpu_program_takes_any_number_of_steps():
    train = noisy_trainer(prefetch=PrefetchConfig(resident=False, steps=3, ahead=2))
    single = noisy_trainer(prefetch=PrefetchConfig(resident=False, steps=1, ahead=2))
    np.testing.assert_allclose(four_steps(train), four_steps(single), atol=1e-5)
    assert list(train._compiled) == [3]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_steps_lower_for_cuda_with_its_solver_and_for_the_cpu_without_lapack(dtype, monkeypatch):
    monkeypatch.setattr("rpe_jax.engine.evaluator.folded_once", lambda model: model)  # so that the step holds the solve
    model, rows = build(dtype=dtype), np.zeros((3, 10), np.int32)
    train = trainer(model, Augmentation(), prefetch=PrefetchConfig(resident=True, steps=3, ahead=2))
    score = Evaluator(model, SPLIT.kind, batch_size=10, preprocessing=PREPROCESSING, mesh=train.mesh)
    for traced in (
        train.program.jitted().trace(train.state, *train._arguments(rows, 0, False)),
        score.program(BATCH).jitted().trace(score.weights, score.statistics(), BATCH, None),
    ):
        cuda, cpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu"))
        assert "cusolver" in cuda
        assert not re.search("lapack|callback", cuda)
        assert not re.search("lapack|cusolver|triangular_solve|callback", cpu)
        assert ("xbf16>" in cuda) == (dtype == "bfloat16")


def test_the_devices_get_copies_that_a_step_may_donate():
    originals = jax.random.key(0), jax.numpy.ones(3)
    for count in (1, 4):
        jax.jit(lambda state: state, donate_argnums=0)(devices.place(originals, make_mesh(count)))
        assert (jax.random.key_data(originals[0]).tolist(), originals[1].tolist()) == ([0, 0], [1, 1, 1])


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_a_checkpoint_from_one_device_resumes_on_four(tiny, tmp_path):
    run = tiny.copy("stopped", tmp_path)
    with pytest.raises(UsageError, match="JAX sees 4"):
        tiny.train(run, devices=5)
    result = tiny.train(run, devices=4)
    assert (result["devices"], result["test_examples"]) == (4, TEST_EXAMPLES)
    tiny.assert_same_end(run, atol=1e-4)


HOST = """
import json, signal, sys
from rpe_jax.cli import main
from tests.training.runs import at_step

number, address, command = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
joining = ["--coordinator", address, "--num-processes", "2", "--process-id", number]
only_1 = lambda *flags: list(flags) * int(number)
statuses = [main(command + joining + only_1("--data-dir", "no such folder")), main(command + only_1("--seed", "1"))]
with at_step(20, lambda: number == "1" and signal.raise_signal(signal.SIGTERM)):
    statuses.append(main(command))
statuses.append(main(command))
print("statuses", statuses, file=sys.stderr)
"""


@pytest.mark.slow
def test_two_processes_fail_stop_and_finish_together(tiny, tmp_path, monkeypatch):
    run = tiny.copy("stopped", tmp_path)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    # Process 1 has a folder of its own, as on a host without a shared disk.
    commands = [json.dumps([*tiny.command(out), "--json"]) for out in (run, tmp_path / "elsewhere")]
    with (
        python("-c", HOST, 0, address, commands[0], devices=1) as leader,
        python("-c", HOST, 1, address, commands[1], devices=1) as follower,
    ):
        outputs, errors = zip(*(child.communicate(timeout=600) for child in (leader, follower)), strict=True)
    for text in errors:
        assert "statuses [2, 2, 143, 0]" in text, "\n".join(errors)
    assert "Another process of this run has stopped" in errors[0]
    assert "seed is 0 there, and 1 here" in errors[1]
    result = json.loads(outputs[0])
    assert (result["devices"], result["test_examples"]) == (2, TEST_EXAMPLES)
    assert 20 < result["resumed_from_step"] <= 27
    assert not (tmp_path / "elsewhere").exists()
    tiny.assert_same_end(run, atol=1e-4)

    # What two processes saved resumes in one.
    (run / "result.json").unlink()
    (run / "checkpoints/36").rename(tmp_path / "36")
    (older,) = saved_steps(run / "checkpoints")  # the stop's own, if the epoch's end came too soon after it
    assert older in (27, result["resumed_from_step"])
    assert tiny.train(run)["resumed_from_step"] == older
    tiny.assert_same_end(run, atol=1e-4)


def test_a_bad_address_is_refused_before_joining(monkeypatch):
    monkeypatch.delattr(jax.distributed, "initialize")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            (("127.0.0.1", 2, 0), "host:port"),
            (("127.0.0.1:99999", 2, 0), "host:port"),
            (("127.0.0.1:1234", 2, 2), "between 0 and 1"),
            (("127.0.0.1:1234", 0, 0), "at least 1"),
            ((f"127.0.0.1:{taken.getsockname()[1]}", 2, 0), "cannot listen"),
        ):
            with pytest.raises(UsageError, match=message):
                join_hosts(*arguments)


@pytest.fixture
def joined(monkeypatch):
    """Stand in for JAX's own joining, and list the options that it gets."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: bool(calls))
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    return calls


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def test_a_name_that_means_loopback_is_pointed_out_and_the_variable_wins(joined, monkeypatch, caplog):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **options: look_up("127.0.0.1", *rest, **options))
    port = free_port()
    join_hosts(f"node1:{port}", 2, 0)
    assert "node1 means 127.0.0.1, which other hosts cannot reach" in caplog.text
    caplog.clear()
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", f"127.0.0.1:{port}")
    join_hosts(f"node1:{port}", 2, 0)
    assert not caplog.text
    assert [call["coordinator_bind_address"] for call in joined] == [f"node1:{port}", f"127.0.0.1:{port}"]


def test_several_hosts_get_no_compile_cache(joined, request):
    shared = jax.config.jax_compilation_cache_dir
    request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", shared))
    jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    join_hosts(f"127.0.0.1:{free_port()}", 2, 1)
    assert jax.config.jax_compilation_cache_dir is None
    use_compile_cache()
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.parametrize(("accelerator", "threads"), [(False, ["1"]), (True, [])])
def test_the_thread_limit_is_set_only_where_the_cpu_will_train(monkeypatch, accelerator, threads):
    seen = []
    config = type("Config", (), {"jax_platforms": "cuda" if accelerator else "cpu", "update": lambda *_: None})
    stand_in = type("Jax", (), {"config": config, "devices": lambda kind: seen.append(os.environ["PJRT_NPROC"])})
    monkeypatch.setattr(devices, "jax", stand_in)
    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    monkeypatch.setattr(devices, "_split_cores", 1)
    devices.use_cpu_cores()
    assert seen == threads
    assert "PJRT_NPROC" not in os.environ
