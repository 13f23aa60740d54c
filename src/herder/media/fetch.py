"""Downloads what a request names, through the outbound guard."""

import asyncio
import gzip
import importlib
import io
import zlib
from functools import partial
from typing import TYPE_CHECKING

from herder.core.errors import SetupError
from herder.media.errors import BadMedia, too_large
from herder.media.sharing import SharedWork
from herder.net.guard import Blocked, Guard, Resolver, system_resolver
from herder.net.tls import client_context
from herder.settings.gateway import GatewaySettings

if TYPE_CHECKING:
    import httpx2

MAX_REDIRECTS = 5
MAX_DOWNLOADS = 32
MAX_URL_CHARS = 16384
_REDIRECTS = (301, 302, 303, 307, 308)
_EVERY_ADDRESS = ("0.0.0.0/0", "::/0")
_HEADERS = {"user-agent": "herder", "accept": "*/*", "accept-encoding": "identity"}


class Fetcher:
    """Nothing is kept once a download ends, since what a URL holds may change. No cookie is kept either."""

    def __init__(self, settings: GatewaySettings, resolver: Resolver = system_resolver) -> None:
        self._settings = settings
        self._guard = Guard(_EVERY_ADDRESS if settings.mm_allow_private_media_hosts else (), resolver)
        self._hosts = frozenset(
            _listed_host(host)
            for entry in settings.mm_allowed_media_domains
            for host in entry.strip(", ").split(",")
        )
        self._downloads: SharedWork[bytes] = SharedWork()
        self._slots = asyncio.Semaphore(MAX_DOWNLOADS)
        self._opening = asyncio.Lock()
        self._transport: httpx2.AsyncBaseTransport | None = None

    async def fetch(self, url: str, modality: str, limit: int) -> bytes:
        if not url[:8].lower().startswith(("http://", "https://")):
            raise BadMedia("its URL must start with http://, https:// or data:")
        if len(url) > MAX_URL_CHARS:
            raise BadMedia(f"its URL is longer than {MAX_URL_CHARS} characters")
        return await self._downloads.run((url, modality), partial(self._download, url, modality, limit))

    async def close(self) -> None:
        if self._transport:
            await self._transport.aclose()

    async def _download(self, url: str, modality: str, limit: int) -> bytes:
        async with self._opening:
            transport = self._transport = self._transport or await asyncio.to_thread(self._open)
        import httpx2

        seconds = self._settings.mm_fetch_timeout_secs
        try:
            async with self._slots, asyncio.timeout(seconds):
                target = httpx2.URL(url)
                for _ in range(MAX_REDIRECTS + 1):
                    reply = await transport.handle_async_request(self._request(target))
                    try:
                        if reply.status_code not in _REDIRECTS or "location" not in reply.headers:
                            return await _read(reply, modality, limit)
                    finally:
                        await reply.aclose()
                    target = target.join(reply.headers["location"])
        except TimeoutError:
            raise BadMedia(f"its download took over {seconds:g} s (--mm-fetch-timeout-secs)") from None
        except Blocked as error:
            raise BadMedia(f"its URL is refused, since {error} (--mm-allow-private-media-hosts)") from None
        except (httpx2.InvalidURL, ValueError):
            raise BadMedia("its URL, or one that it redirects to, is malformed") from None
        except (httpx2.HTTPError, OSError, EOFError, zlib.error) as error:
            raise BadMedia(f"its download failed: {_cause(error)}") from None
        raise BadMedia(f"its URL redirects more than {MAX_REDIRECTS} times")

    def _open(self) -> "httpx2.AsyncBaseTransport":
        from herder.net.guarded_http import GuardedTransport

        importlib.import_module("anyio._backends._asyncio")  # Or the first connection would, on the loop.
        tls = client_context("http/1.1", self._settings.ca_cert_paths)
        return GuardedTransport(self._guard, tls, MAX_DOWNLOADS)

    def _request(self, target: "httpx2.URL") -> "httpx2.Request":
        import httpx2

        if target.scheme not in ("http", "https"):
            raise BadMedia("it redirects to a URL that is not http(s)")
        if not target.host or not 0 < (target.port or 1) < 65536:
            raise ValueError(target)
        if self._hosts and target.raw_host.decode().lower().removesuffix(".") not in self._hosts:
            raise BadMedia(f"the host {target.host!r} is not among --mm-allowed-media-domains")
        request = httpx2.Request("GET", target, headers=_HEADERS)
        if target.userinfo:
            return next(httpx2.BasicAuth(target.username, target.password).auth_flow(request))
        return request


async def _read(reply: "httpx2.Response", modality: str, limit: int) -> bytes:
    if reply.status_code != 200:
        raise BadMedia(f"its server answered with status {reply.status_code}")
    if int(reply.headers.get("content-length", 0)) > limit:
        raise too_large(limit, modality)
    pieces, size = [], 0
    async for piece in reply.aiter_raw():
        if (size := size + len(piece)) > limit:
            raise too_large(limit, modality)
        pieces.append(piece)
    # Object stores send what was uploaded compressed as it is, whatever was asked for.
    compressed = reply.headers.get("content-encoding", "").strip().lower() == "gzip"
    if len(data := await asyncio.to_thread(_join, pieces, compressed, limit)) > limit:
        raise too_large(limit, modality)
    return data


def _join(pieces: list[bytes], compressed: bool, limit: int) -> bytes:
    data = b"".join(pieces)
    if not compressed:
        return data
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        return file.read(limit + 1)


def _cause(error: Exception) -> str:
    """The library's own words may hold the address that a name resolved to."""
    text = str(error)
    if "does not resolve" in text:
        return "the host name does not resolve"
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return "the server's certificate is not trusted for that host name"
    if type(error).__name__ == "ConnectError":
        return "no connection could be made"
    return "the server's reply was cut off or malformed"


def _listed_host(entry: str) -> str:
    host = entry.strip().lower().strip("[]").removesuffix(".")
    try:
        if host and not set(host) & set("/*@ ") and host.count(":") != 1:
            return host.encode("idna").decode()
    except UnicodeError:
        pass
    raise SetupError(f"--mm-allowed-media-domains takes bare host names, not {entry!r}")
