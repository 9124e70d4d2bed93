import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

SCRIPT = """
import sys, jax, rpe_jax
rpe_jax.check_encoding, rpe_jax.encoding("cayley")
heavy = {"flax", "optax", "orbax", "tensorflow_datasets", "matplotlib", "pandas"}
print(sorted(heavy & set(sys.modules)), jax.live_arrays())
"""


@pytest.mark.slow
def test_the_core_needs_only_jax_and_makes_no_array():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout == "[] []\n"


@pytest.mark.slow
def test_the_flax_adapters_load_no_model():
    subprocess.run([sys.executable, "-m", "tests.standalone", "flax"], cwd=ROOT, check=True)


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_package_takes_from_another_only_what_its_init_offers():
    reaching_inside = []
    for file in (ROOT / "rpe_jax").rglob("*.py"):
        own_package = file.relative_to(ROOT).parts[1]
        for module in imported_modules(file):
            parts = module.split(".")
            is_foreign = parts[0] == "rpe_jax" and len(parts) > 2 and parts[1] != own_package
            if is_foreign and not ROOT.joinpath(*parts).is_dir():
                reaching_inside.append(f"{file.relative_to(ROOT)} imports {module}")
    assert reaching_inside == []
