"""Keeps the fuzz targets working, with no need of atheris."""

import importlib

import pytest

from fuzz.targets import NAMES

LONGEST_WORD = 64
"""libFuzzer leaves out longer ones."""


@pytest.mark.parametrize("name", NAMES)
def test_each_seed_is_valid_input_and_may_end_early(name):
    target = importlib.import_module(f"fuzz.targets.{name}")
    assert target.SEEDS
    assert all(0 < len(word) <= LONGEST_WORD for word in target.WORDS)
    for seed in target.SEEDS:
        assert target.check(seed)
        target.check(seed[: len(seed) // 2])
    target.check(b"")
