"""Plays a workload against a server, in real time."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from herder.core.errors import SetupError
from herder.sim.load.endpoint import PATHS, Endpoint, describe, read_bounded
from herder.sim.load.player import DRAIN, Player
from herder.sim.load.stats import Sample, Summary
from herder.sim.load.stream import BrokenStream, StreamReader, error_message
from herder.sim.load.text import spell
from herder.sim.load.workload import Turn, Workload

POLL_INTERVAL = 0.1
MISTAKES = (400, 401, 403, 404, 405, 422)
MISTAKES_TO_GIVE_UP = 20
KEEPALIVE = 2
"""Below the 5 s after which uvicorn drops a connection, since that race would count as the server's error."""


async def drive(
    workload: Workload,
    endpoint: Endpoint,
    *,
    drain: float = DRAIN,
    watch: Callable[[Player], None] | None = None,
) -> Summary:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE),
        headers=endpoint.headers,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as http:
        run = LiveRun(http, endpoint, await endpoint.find_model(http), workload, drain)
        try:
            while not run.player.done:
                await asyncio.sleep(POLL_INTERVAL)
                run.check()
                if watch is not None:
                    watch(run.player)
        finally:
            summary = run.player.stop()
            await run.abandon()
        return summary


class PreciseClock:
    """uvloop's own clock moves in whole milliseconds, and only between callbacks."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def time(self) -> float:
        return time.perf_counter()

    def call_later(self, delay: float, callback: Callable[[], None], /) -> object:
        return self._loop.call_later(delay, callback)


class LiveRun:
    def __init__(
        self, http: aiohttp.ClientSession, endpoint: Endpoint, model: str, workload: Workload, drain: float
    ) -> None:
        self._http = http
        self._endpoint = endpoint
        self._model = model
        self._url = endpoint.route(PATHS[endpoint.api])
        self._tasks: set[asyncio.Task[None]] = set()
        self._accepted = False
        self._mistakes = 0
        self._fatal: BaseException | None = None
        self.player = Player(workload, PreciseClock(), self._send, drain)

    def check(self) -> None:
        if self._fatal is not None:
            raise self._fatal

    async def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _send(self, turn: Turn, sample: Sample, answered: Callable[[], None]) -> None:
        task = asyncio.create_task(self._request(turn, sample, answered))
        self._tasks.add(task)
        task.add_done_callback(self._retire)

    def _retire(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            error = task.exception()  # Even after the first: asyncio logs one that nobody has asked for.
            self._fatal = self._fatal or error

    async def _request(self, turn: Turn, sample: Sample, answered: Callable[[], None]) -> None:
        body = self._endpoint.body(self._model, spell(turn.prompt), turn.output_tokens)
        sample.prompt_tokens = turn.prompt.length
        sample.sent = self.player.now()
        try:
            async with self._http.post(self._url, data=body, allow_redirects=False) as reply:
                if reply.status == 200:
                    await self._read_stream(reply, sample)
                else:
                    sample.error = f"HTTP {reply.status}: {error_message(await read_bounded(reply))}"
                    self._note_refusal(reply.status, sample.error)
        except (BrokenStream, aiohttp.ClientError, TimeoutError) as error:
            sample.error = describe(error)
        answered()

    async def _read_stream(self, reply: aiohttp.ClientResponse, sample: Sample) -> None:
        self._accepted = True
        if reply.content_type == "application/json":
            raise BrokenStream("the reply is not a stream")
        reader = StreamReader(sample)
        now = self.player.now
        while received := await reply.content.readany():
            reader.feed(received, now())
        reader.end()

    def _note_refusal(self, status: int, error: str) -> None:
        self._mistakes += status in MISTAKES
        if self._mistakes >= MISTAKES_TO_GIVE_UP and not self._accepted:
            advice = "; pass --no-ignore-eos" if "ignore_eos" in error else ""
            raise SetupError(f"{self._endpoint.address} refuses every request: {error}{advice}")
