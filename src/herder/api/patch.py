"""Changes to a body that is otherwise relayed as it came."""

from collections.abc import Mapping

import msgspec

from herder.api.json_body import decode_request

_TOP_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw])


def top_level(body: bytes) -> dict[str, msgspec.Raw]:
    return decode_request(body, _TOP_LEVEL)


def patch_body(body: bytes, changes: Mapping[str, object]) -> bytes:
    """Sets top-level keys. Every other value keeps its bytes and its place."""
    return msgspec.json.encode({**top_level(body), **changes})
