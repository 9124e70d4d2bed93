"""The published comparisons of encodings, which docs/results.md shows."""
