import subprocess
import sys

SCRIPT = """
import sys, jax, rpe_jax
rpe_jax.check_encoding, rpe_jax.encoding("cayley")
heavy = {"flax", "optax", "orbax", "tensorflow_datasets", "matplotlib", "pandas"}
print(sorted(heavy & set(sys.modules)), jax.live_arrays())
"""


def test_the_core_needs_only_jax_and_makes_no_array():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout == "[] []\n"
