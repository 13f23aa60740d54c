"""Reads request bodies within bounds on size, on time, and on the memory that all of them hold."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from herder.core.errors import HerderError, InvalidRequest, Unavailable
from herder.server.incoming import Incoming
from herder.settings.gateway import RequestSettings

LEAST_TOTAL_BYTES = 2**31
LARGEST_BODIES_HELD = 4
INFLATED_AT_ONCE = 256 * 2**10


class Bodies:
    def __init__(self, settings: RequestSettings) -> None:
        self._limit = settings.max_payload_size
        self._stall_timeout = settings.client_stall_timeout_secs
        self._room = max(LEAST_TOTAL_BYTES, LARGEST_BODIES_HELD * self._limit)

    async def read(self, http: Incoming) -> bytes:
        """The body counts against the total until it is given to `release`."""
        if http.complete and "content-encoding" not in http.headers:
            body, http.pieces = b"".join(http.pieces), []
            self._hold(len(body), len(body))
            return body
        self._check(int(http.headers.get("content-length", "").lstrip("0") or 0))
        pieces: list[bytes] = []
        size = 0
        try:
            async for piece in _decoded(self._arriving(http), http.headers.get("content-encoding", "")):
                self._hold(len(piece), size + len(piece))
                pieces.append(piece)
                size += len(piece)
        except BaseException:
            self._room += size
            raise
        return b"".join(pieces)

    def release(self, body: bytes) -> None:
        self._room += len(body)

    def _hold(self, more: int, total: int) -> None:
        if total > self._limit or more > self._room:
            self._check(total)
            raise Unavailable("The gateway holds too many large requests", retry_after=1)
        self._room -= more

    def _check(self, size: int) -> None:
        if size > self._limit:
            message = f"The request body is over the limit of {self._limit} bytes (--max-payload-size)"
            raise HerderError(message, status=413, code="payload_too_large")

    async def _arriving(self, http: Incoming) -> AsyncIterator[bytes]:
        size = 0
        while http.pieces or not http.complete:
            if http.pieces:
                piece, http.pieces = b"".join(http.pieces), []
                self._check(size := size + len(piece))
                yield piece
            elif http.fault:
                raise http.fault
            else:
                await self._wait_for_more(http)

    async def _wait_for_more(self, http: Incoming) -> None:
        try:
            async with asyncio.timeout(self._stall_timeout):
                await http.connection.more_of(http)
        except TimeoutError:
            message = f"No more of the request body came for {self._stall_timeout:g} s"
            raise HerderError(message, status=408, code="request_timeout") from None


def _decoded(pieces: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    match encoding.lower():
        case "" | "identity" | "utf-8" | "utf8":  # Some Java clients name their charset here.
            return pieces
        case "gzip" | "x-gzip" | "deflate":
            return _inflated(pieces)
    message = f"The content encoding {encoding[:40]!r} is not supported; use gzip, deflate or none"
    raise HerderError(message, status=415, code="unsupported_content_encoding")


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    mismatch = "The request body does not match its encoding headers"
    inflater = None
    async for piece in pieces:
        more = True
        while piece or more:
            if inflater is None or inflater.eof:  # A gzip file may have several members.
                # Some clients send `deflate` bare, with neither gzip's nor zlib's head.
                bare = piece[0] != 0x1F and piece[0] & 0x0F != zlib.DEFLATED
                inflater = zlib.decompressobj(-zlib.MAX_WBITS if bare else 32 + zlib.MAX_WBITS)
            try:
                inflated = inflater.decompress(piece, INFLATED_AT_ONCE)
            except zlib.error:
                raise InvalidRequest(mismatch) from None
            piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            more = len(inflated) == INFLATED_AT_ONCE and not inflater.eof
            yield inflated
            await asyncio.sleep(0)
    if inflater and not inflater.eof:
        raise InvalidRequest(mismatch)
