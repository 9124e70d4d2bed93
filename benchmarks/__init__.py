"""Speed and memory benchmarks. Run them from the checkout, on a quiet machine: `python -m benchmarks.steps`."""
