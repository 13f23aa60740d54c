"""A tool call's arguments as a value."""

from typing import Any

import msgspec

_OBJECT = msgspec.json.Decoder(dict[str, Any])


def arguments_of(text: str) -> dict[str, Any] | None:
    """None unless they are a JSON object. Whatever this gives can be encoded again."""
    try:
        return _OBJECT.decode(text)
    except (ValueError, RecursionError):
        return None
