"""Worker URLs, as operators write them."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from herder.core.errors import InvalidRequest

DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 80, "grpcs": 443}
HOST = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-f:.]*:[0-9a-f:.]*(%\w+)?", re.ASCII)


@dataclass(frozen=True)
class WorkerUrl:
    scheme: str
    """Empty where the operator gave none: both HTTP and gRPC are tried."""
    host: str
    port: int
    prefix: str
    """The path under which an HTTP worker's routes lie."""

    @property
    def secure(self) -> bool:
        return self.scheme in ("https", "grpcs")

    @property
    def connection_mode(self) -> str | None:
        return self.scheme.removesuffix("s") or None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == DEFAULT_PORTS.get(self.scheme) else f":{self.port}"
        return f"{self.scheme}{'://' if self.scheme else ''}{host}{port}{self.prefix}"


def parse_worker_url(text: str) -> WorkerUrl:
    """Spellings of one address give equal values: letter case, spaces, a final slash or `/v1`."""

    def malformed(cause: str) -> InvalidRequest:
        shown = re.sub(r"(?<=:)[^/@:]+@(?=.*\D)", "***@", text)
        return InvalidRequest(f"Malformed worker URL {shown!r}: {cause}", param="url")

    url = text.strip()
    if re.search(r"[^!-~]", url):
        raise malformed("it holds a space or a character outside ASCII")
    if re.search(r"@\d+$", url):
        raise malformed("data-parallel ranks cannot be named; give the engine's own URL")
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        port = parts.port
    except ValueError:
        raise malformed("expected HOST:PORT, with a port from 1 to 65535") from None
    if parts.scheme and parts.scheme not in DEFAULT_PORTS:
        raise malformed("the scheme must be http, https, grpc or grpcs")
    if not parts.hostname or not HOST.fullmatch(parts.hostname):
        raise malformed("it names no valid host")
    if parts.username is not None or parts.query or parts.fragment:
        raise malformed("it may hold no credentials, query or fragment")
    if port == 0 or (port is None and not parts.scheme):
        raise malformed("expected HOST:PORT, with a port from 1 to 65535")
    prefix = parts.path.rstrip("/").removesuffix("/v1")
    if prefix and not parts.scheme.startswith("http"):
        raise malformed("only an http(s) URL may have a path")
    return WorkerUrl(parts.scheme, parts.hostname, port or DEFAULT_PORTS[parts.scheme], prefix)
