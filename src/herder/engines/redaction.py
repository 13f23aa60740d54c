"""Takes keys and addresses out of an engine's account of itself. SGLang reports even its `--api-key`."""

import re
from typing import Any

import msgspec

from herder.core.errors import WorkerError

PRIVATE = re.compile(r"secret|password|(^|_)(key|token|host|port|addr|address|ip|url|endpoint)(e?s)?$")
COUNT = re.compile(r"_tokens$")
ADDRESS = re.compile(r"\w://")


def redacted_json(report: bytes) -> object:
    try:
        return _within(msgspec.json.decode(report))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise WorkerError("The worker's account of itself is not JSON") from None


def _redacted(facts: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _within(value)
        for name, value in facts.items()
        if (COUNT.search(name) or not PRIVATE.search(name.lower())) and not _is_address(value)
    }


def _within(value: object) -> object:
    if isinstance(value, list):
        return [_within(each) for each in value]
    return _redacted(value) if isinstance(value, dict) else value


def _is_address(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_address, value))
    return isinstance(value, str) and bool(ADDRESS.search(value))
