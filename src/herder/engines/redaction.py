"""Takes keys and addresses out of what an upstream says. SGLang reports even its `--api-key`."""

import re
from typing import Any

import msgspec

from herder.core.errors import WorkerError
from herder.engines.urls import WorkerUrl

PRIVATE = re.compile(r"secret|password|(^|_)(key|token|host|port|addr|address|ip|url|endpoint)(e?s)?$")
COUNT = re.compile(r"_tokens$")
ADDRESS = re.compile(r"\w://")
MASK = "***"
PLACEHOLDER_KEY = re.compile(r"[^\W_]{0,7}")
"""Such as `EMPTY` or `test`. Masking it would hide ordinary words, and so give it away."""
HOLDS_ERROR = re.compile(rb'"error"\s*:\s*["{]|"(?:type|object)"\s*:\s*"error"')
"""A model's text cannot imitate it, since JSON escapes quotes."""


class Secrets:
    """One worker's key and address, which its errors may quote."""

    def __init__(self, url: WorkerUrl, key: str | None) -> None:
        host = re.escape(url.host)
        if ":" in url.host:
            host = rf"\[?{host}\]?"
        elif "." not in url.host:  # It may be an ordinary word, such as "worker".
            host = rf"(?<=//){host}|\b{host}(?=:\d)"
        patterns = [rf"(?i:{host})(?::{url.port})?(?!\w|:\d)(?:{re.escape(url.prefix)})?"]
        if key and not PLACEHOLDER_KEY.fullmatch(key):
            patterns.insert(0, re.escape(key))
        self._pattern = re.compile("|".join(patterns))

    def masked(self, text: str) -> str:
        return self._pattern.sub(MASK, text)

    def masked_event(self, data: bytes) -> bytes:
        """An answer stays as it is."""
        if not (HOLDS_ERROR.search(data) or data.startswith((b"event: error", b"event:error"))):
            return data
        return self.masked(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def hide_in(self, error: WorkerError) -> WorkerError:
        error.message = self.masked(error.message)
        error.args = (error.message,)
        return error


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
