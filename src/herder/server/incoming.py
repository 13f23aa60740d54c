"""One HTTP request, as far as it has arrived."""

import asyncio
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct

from herder.core.errors import HerderError

if TYPE_CHECKING:
    from herder.server.connection import Connection


class Incoming(Struct):
    connection: "Connection"
    method: str
    target: str
    """As it was sent: escaped, and with its query."""
    headers: dict[str, str]
    """By lower-case name. A repeated header has its first value or, if it is a list, all of them."""
    keep_alive: bool
    takes_chunks: bool
    pieces: list[bytes]
    """What has come of the body, and has not been taken."""
    complete: bool = False
    fault: HerderError | None = None
    """Why the rest cannot be read."""
    arrival: asyncio.Future[None] | None = None
    """Of more of the body, while someone waits for it."""
    match_info: Mapping[str, str] = MappingProxyType({})
    """The parameters in the route's path."""

    @property
    def escaped_path(self) -> str:
        path = self.target.partition("?")[0].partition("#")[0]
        if path.startswith("/"):
            return path
        try:
            return urlsplit(path).path  # A proxy may send a whole URL.
        except ValueError:
            return path

    @property
    def path(self) -> str:
        return unquote(self.escaped_path)

    @property
    def query(self) -> dict[str, str]:
        """The first value of each name."""
        pairs = parse_qsl(self.target.partition("?")[2], keep_blank_values=True)
        return dict(pairs) | dict(reversed(pairs))

    @property
    def remote(self) -> str:
        return self.connection.remote
