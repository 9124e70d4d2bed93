import json
import os

import pytest

from rpe_jax.engine import compiling
from tests.training.runs import python

SCRIPT = """
import json, jax, rpe_jax.cli.train, rpe_jax.training
from rpe_jax.cli import main

def settings():
    return [jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size]

imported = settings(), jax.config.jax_num_cpu_devices
main(["evaluate", "no such run"])
jax.jit(lambda x: x + 1)(1.0)
print(json.dumps([*imported, settings(), jax.config.jax_num_cpu_devices]))
"""


@pytest.mark.slow
def test_commands_switch_it_on_and_imports_do_not(tmp_path, monkeypatch):
    monkeypatch.setenv("RPE_JAX_CACHE_DIR", str(tmp_path))
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_NUM_CPU_DEVICES", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path / "compiled"
    folder.mkdir()
    (folder / "killed-cache").write_bytes(b"half")  # left alone, it would keep JAX from adding anything
    with python("-c", SCRIPT, devices=None) as child:
        output, errors = child.communicate(timeout=600)
    assert child.returncode == 0, errors
    before, devices_before, after, devices_after = json.loads(output)
    assert (before, devices_before) == ([None, -1], -1)
    assert after == [str(folder), 2**30]
    assert devices_after >= 1
    assert [path.name[:3] for path in folder.glob("*-cache")] == ["jit"]


def test_the_least_recently_used_entries_go(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_ENTRIES", 2)
    for key, used in {"a": 30, "b": 10, "c": 20}.items():
        (tmp_path / f"{key}-cache").touch()
        (tmp_path / f"{key}-atime").touch()
        os.utime(tmp_path / f"{key}-atime", (used, used))
    compiling._tidy(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-atime", "a-cache", "c-atime", "c-cache"]
