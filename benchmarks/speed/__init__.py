"""The speed targets that `python -m benchmarks.speed` checks."""
