"""A saved run. Later releases must read these files, so a change of meaning needs a new version."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from herder.core.errors import SetupError
from herder.sim.load.stats import Summary
from herder.sim.load.trace_files import read_text

FORMAT_VERSION = 1


class Run(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    label: str
    workload: str
    seed: int
    summary: Summary
    setup: dict[str, Any]
    """What ran, for people to read: the target, the workload's parameters and Herder's version."""


class _Versioned(Struct):
    format_version: int


def saved_form(run: Run) -> bytes:
    return msgspec.json.format(msgspec.json.encode(run)) + b"\n"


def load_run(path: Path) -> Run:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) > FORMAT_VERSION:
            raise SetupError(f"{path}: format version {version} needs a newer Herder")
        return msgspec.json.decode(text, type=Run)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: not a run saved by `herder bench --output`: {error}") from None


def distinct_names(runs: Sequence[Run]) -> list[str]:
    """Each run's label, with whatever else it takes to tell the runs apart."""
    names = [run.label for run in runs]
    if len({run.workload for run in runs}) > 1:
        names = [f"{name}, {run.workload}" for name, run in zip(names, runs, strict=True)]
    if len({run.seed for run in runs}) > 1:
        names = [f"{name}, seed {run.seed}" for name, run in zip(names, runs, strict=True)]
    return [name if names.count(name) == 1 else f"{name} ({place})" for place, name in enumerate(names, 1)]
