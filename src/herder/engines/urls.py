"""Worker URLs, as operators write them."""

import posixpath
import re
from dataclasses import dataclass, replace
from typing import Literal, cast
from urllib.parse import urlsplit

from herder.core.errors import InvalidRequest

ConnectionMode = Literal["http", "grpc", "zmq"]

DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 80, "grpcs": 443}
MAX_IPC_PATH = 107 - len("-out.sock")
"""The longest path of a Unix socket, less what is appended."""
HOST = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-f:.]*:[0-9a-f:.]*(%\w+)?", re.ASCII)
VERSION = re.compile(r"/v\d")


@dataclass(frozen=True)
class WorkerUrl:
    scheme: str
    """Empty where the operator gave none: both HTTP and gRPC are tried."""
    host: str
    port: int
    prefix: str
    """The path under which an HTTP worker's routes lie, or that of a ZMQ worker's sockets."""
    rank: int | None = None
    """Set if the URL names one data-parallel rank."""
    suffix: str = ""
    """A final `/v1` that follows another version, and so would not be implied."""

    @property
    def api_base(self) -> str:
        """A path that names a version of its own, as Gemini's does, takes no further `/v1`."""
        return self.prefix + (self.suffix if VERSION.search(self.prefix) else "/v1")

    @property
    def secure(self) -> bool:
        return self.scheme in ("https", "grpcs")

    @property
    def connection_mode(self) -> ConnectionMode | None:
        mode = "zmq" if self.scheme == "ipc" else self.scheme.removesuffix("s")
        return cast(ConnectionMode, mode) if mode else None

    def __str__(self) -> str:
        if self.rank is not None:
            return f"{replace(self, rank=None)}@{self.rank}"
        if self.scheme == "ipc":
            return f"ipc://{self.prefix}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == DEFAULT_PORTS.get(self.scheme) else f":{self.port}"
        return f"{self.scheme}{'://' if self.scheme else ''}{host}{port}{self.prefix}{self.suffix}"


def parse_worker_url(text: str) -> WorkerUrl:
    """Spellings of one address give equal values: letter case, spaces, a final slash, an implied `/v1`."""

    def malformed(cause: str) -> InvalidRequest:
        shown = re.sub(r"(?<=:)[^/@:]+@(?=.*\D)", "***@", text)
        return InvalidRequest(f"Malformed worker URL {shown!r}: {cause}", param="url")

    url = text.strip()
    if re.search(r"[^!-~]", url):
        raise malformed("it holds a space or a character outside ASCII")
    rank = None
    if ranked := re.fullmatch(r"(.*)@(\d{1,4})", url):
        url, rank = ranked[1], int(ranked[2])
    if url[:6].lower() == "ipc://":
        path = posixpath.normpath(url[6:])
        if not path.startswith("/") or path.endswith("/") or len(path) > MAX_IPC_PATH:
            raise malformed(f"expected an absolute path of at most {MAX_IPC_PATH} characters after ipc://")
        return WorkerUrl("ipc", "127.0.0.1", 0, path, rank)
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        port = parts.port
    except ValueError:
        raise malformed("expected HOST:PORT, with a port from 1 to 65535") from None
    if parts.scheme and parts.scheme not in DEFAULT_PORTS:
        raise malformed("the scheme must be http, https, grpc, grpcs or ipc")
    if not parts.hostname or not HOST.fullmatch(parts.hostname):
        raise malformed("it names no valid host")
    if parts.username is not None or parts.query or parts.fragment:
        raise malformed("it may hold no credentials, query or fragment")
    if port == 0 or (port is None and not parts.scheme):
        raise malformed("expected HOST:PORT, with a port from 1 to 65535")
    path = parts.path.rstrip("/")
    prefix = path.removesuffix("/v1")
    suffix = path.removeprefix(prefix) if VERSION.search(prefix) else ""
    if prefix and not parts.scheme.startswith("http"):
        raise malformed("only an http(s) URL may have a path")
    return WorkerUrl(parts.scheme, parts.hostname, port or DEFAULT_PORTS[parts.scheme], prefix, rank, suffix)
