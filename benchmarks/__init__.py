"""Herder measured beside SMG: `python -m benchmarks --help`."""
