"""The small pieces of JSON that requests and replies share."""

import base64
import secrets
from typing import Any

from herder.api.fields import Fields, invalid, quoted, wrong_type
from herder.core.errors import Unsupported

Json = dict[str, Any]

MAX_METADATA_PAIRS = 64
MAX_METADATA_LENGTH = 4096
_PACKED = "herder1."


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def unsupported(param: str, what: str) -> Unsupported:
    return Unsupported(f"Unsupported '{param}': {what}.", param=param)


def read_metadata(fields: Fields) -> Json:
    metadata = fields.optional("metadata", dict) or {}
    if len(metadata) > MAX_METADATA_PAIRS:
        raise invalid("metadata", f"expected at most {MAX_METADATA_PAIRS} keys, but got {len(metadata)}")
    for key, value in metadata.items():
        if type(value) in (dict, list):
            raise wrong_type("metadata", "a string as each value", value)
        if max(len(key), len(str(value))) > MAX_METADATA_LENGTH:
            raise invalid("metadata", f"the entry {quoted(key)} is over {MAX_METADATA_LENGTH} characters")
    return metadata


def pack_text(text: str) -> str:
    """Encoded, not encrypted: the text is the client's own, and any gateway must read it with no key."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_text(packed: str) -> str | None:
    """None for what another service made."""
    if not packed.startswith(_PACKED):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        return None
