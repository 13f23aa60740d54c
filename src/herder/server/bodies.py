"""Reads request bodies within bounds on size, on time, and on the memory that all of them hold."""

import asyncio

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from herder.core.errors import HerderError, InvalidRequest, Unavailable
from herder.settings.gateway import RequestSettings

LEAST_TOTAL_BYTES = 2**31
LARGEST_BODIES_HELD = 4


class Bodies:
    def __init__(self, settings: RequestSettings) -> None:
        self._limit = settings.max_payload_size
        self._stall_timeout = settings.client_stall_timeout_secs
        self._room = max(LEAST_TOTAL_BYTES, LARGEST_BODIES_HELD * self._limit)

    async def read(self, http: web.Request) -> bytes:
        """The body counts against the total until it is given to `release`."""
        self._check(http.content_length or 0)
        content = http.content
        pieces: list[bytes] = []
        size = 0
        try:
            while not content.at_eof():
                piece = content.read_nowait() or await self._wait_for_more(http)
                pieces.append(piece)
                size += len(piece)
                self._room -= len(piece)
                self._check(size)
                if self._room < 0:
                    raise Unavailable("The gateway holds too many large requests", retry_after=1)
        except BaseException as error:
            self._room += size
            if isinstance(error, web.RequestPayloadError | HttpProcessingError):
                raise InvalidRequest("The request body does not match its encoding headers") from None
            raise
        return b"".join(pieces)

    def release(self, body: bytes) -> None:
        self._room += len(body)

    def _check(self, size: int) -> None:
        if size > self._limit:
            message = f"The request body is over the limit of {self._limit} bytes (--max-payload-size)"
            raise HerderError(message, status=413, code="payload_too_large")

    async def _wait_for_more(self, http: web.Request) -> bytes:
        try:
            async with asyncio.timeout(self._stall_timeout):
                return await http.content.readany()
        except TimeoutError:
            message = f"No more of the request body came for {self._stall_timeout:g} s"
            raise HerderError(message, status=408, code="request_timeout") from None
