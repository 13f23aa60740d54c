"""The load: users who stay, clients that leave, and clients that stop reading."""

import asyncio
import json
import random
import socket
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from soak.apis import APIS
from soak.fleet import STEP_SECONDS
from soak.gateway import PATIENCE_SECONDS
from soak.kinds import GENERATING, KINDS, Kind
from soak.model import Model
from soak.report import Report
from soak.user import User

USERS = 32
MOST_UNREAD = 16
ENDLESS_TOKENS = int(2 * PATIENCE_SECONDS / STEP_SECONDS)
"""Such an answer, if nobody aborts it, outlasts the wait for the gateway to come to rest."""
LEFT = "clients that left"
STALLED = "clients that stopped reading"


class Crowd:
    def __init__(self, url: str, model: Model, report: Report, seed: int) -> None:
        self._url = url
        self._model = model
        self._report = report
        self._chance = random.Random(f"crowd {seed}")
        self._turns = self._every_kind_in_turn()
        self._stopping = False
        self._unread: deque[socket.socket] = deque()
        self.users: list[User] = []

    @asynccontextmanager
    async def active(self) -> AsyncIterator[None]:
        """At its end each request is waited for. Unread connections stay open: the gateway must drop them."""
        self._stopping = False
        self.users = [User(self._url, self._model, self._report) for _ in range(USERS)]
        async with asyncio.TaskGroup() as group:
            for user in self.users:
                group.create_task(self._stay(user))
            group.create_task(self._leave(random.Random(self._chance.random())))
            group.create_task(self._stall(random.Random(self._chance.random())))
            yield
            self._stopping = True

    def close(self) -> None:
        while self._unread:
            self._unread.pop().close()

    def _every_kind_in_turn(self) -> Iterator[tuple[Kind, random.Random]]:
        while True:
            for kind in self._chance.sample(KINDS, len(KINDS)):
                yield kind, random.Random(self._chance.random())

    async def _stay(self, user: User) -> None:
        async with user.session:
            while not self._stopping:
                kind, chance = next(self._turns)
                await asyncio.sleep(chance.random() * 0.4)
                await user.ask(kind, chance)

    async def _leave(self, chance: random.Random) -> None:
        while not self._stopping:
            with await self._open(chance, stream=chance.random() < 0.7):
                await asyncio.sleep(chance.choice((0, 0.01, 0.1, 1)) * chance.random())
            self._report.events[LEFT] += 1
            await asyncio.sleep(0.2)

    async def _stall(self, chance: random.Random) -> None:
        while not self._stopping:
            self._unread.append(await self._open(chance, stream=True))
            if len(self._unread) > MOST_UNREAD:
                self._unread.popleft().close()
            self._report.events[STALLED] += 1
            await asyncio.sleep(2)

    async def _open(self, chance: random.Random, stream: bool) -> socket.socket:
        """Asks for an endless answer, and reads none of it."""
        kind = chance.choice([kind for kind in GENERATING if kind.feature in ("text", "image")])
        api, question = APIS[kind.api], replace(kind.question(chance), tokens=ENDLESS_TOKENS, stream=stream)
        stored = {"store": True} if kind.api == "responses" else {}
        body = json.dumps(api.body(question) | stored)
        request = f"POST {api.path} HTTP/1.1\r\nhost: soak\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        connection, loop = socket.socket(), asyncio.get_running_loop()
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        with suppress(ConnectionResetError, BrokenPipeError):  # It met the process that was being killed.
            await loop.sock_connect(connection, ("127.0.0.1", urlsplit(self._url).port))
            await loop.sock_sendall(connection, request.encode())
        return connection
