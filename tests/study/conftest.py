import pytest


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    """Workers skip the optimisations that take far longer than a tiny model's few steps."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
