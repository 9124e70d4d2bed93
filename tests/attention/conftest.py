import pytest

from rpe_jax.functional.attention import call, neighbours, tiling


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """A few dozen tokens fill many tiles and leaves, whatever cores the machine has."""
    monkeypatch.setattr(tiling, "CPU_SIDE", 16)
    monkeypatch.setattr(tiling, "ACCELERATOR_SIDE", 16)
    monkeypatch.setattr(tiling, "FEW_QUERIES", 2)
    monkeypatch.setattr(tiling, "spare_cores", lambda: 1)
    monkeypatch.setattr(call, "LONGEST_WHOLE_CACHE", 16)
    monkeypatch.setattr(neighbours, "FEWEST_SORTED_TOKENS", 8)
    monkeypatch.setattr(neighbours, "QUERY_LEAF", 4)
    monkeypatch.setattr(neighbours, "KEY_LEAF", 2)
    monkeypatch.setattr(neighbours, "LEAVES_IN_BRANCH", 4)
    monkeypatch.setattr(neighbours, "CPU_STEP", neighbours.Step(2, 3, 3))
