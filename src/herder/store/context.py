"""The request headers that are saved with a request's records."""

import re
from collections.abc import Mapping, Sequence

from herder.core.errors import SetupError

FLAG = "--storage-context-headers"
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
CREDENTIALS = frozenset({"authorization", "proxy-authorization", "x-api-key", "cookie"})


class ContextHeaders:
    def __init__(self, entries: Sequence[str]) -> None:
        self._headers: dict[str, str] = {}
        for entry in entries:
            header, _, key = (part.strip() for part in entry.partition("="))
            if not HEADER_NAME.fullmatch(header) or not key:
                raise SetupError(f"{FLAG} takes HEADER=KEY, such as x-user-id=user, not {entry[:60]!r}")
            if header.lower() in CREDENTIALS:
                raise SetupError(f"{FLAG} cannot name {header}: it would store the clients' credentials")
            if self._headers.setdefault(key, header.lower()) != header.lower():
                raise SetupError(f"{FLAG} saves two headers as {key!r}")

    def read(self, headers: Mapping[str, str]) -> dict[str, str]:
        values = ((key, headers.get(name, "").strip()) for key, name in self._headers.items())
        return {key: _valid_text(value) for key, value in values if value}


def _valid_text(value: str) -> str:
    """Bytes that are not UTF-8 arrive as lone surrogates, which PostgreSQL cannot read from JSON."""
    sent = value.encode(errors="surrogateescape")
    try:
        return sent.decode()
    except UnicodeDecodeError:
        return sent.decode("latin-1")
