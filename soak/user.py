"""A client that stays for its answers, and judges each."""

import asyncio
import json
import random
import socket
from dataclasses import replace
from typing import Any

import aiohttp

from soak.apis import APIS, Json, Refused, Wrong, raise_any_error
from soak.gateway import PATIENCE_SECONDS
from soak.kinds import Kind
from soak.model import Answer, Model, Question
from soak.report import Report

HANG_SECONDS = 2 * PATIENCE_SECONDS
RESPONSES = APIS["responses"].path


class User:
    """It has one connection at a time, whose port tells which gateway process holds it."""

    def __init__(self, url: str, model: Model, report: Report) -> None:
        self._model = model
        self._report = report
        self.port = 0
        self.severed = False
        """Whether the process that holds its connection was killed."""
        connector = aiohttp.TCPConnector(limit=1, socket_factory=self._new_socket)
        self.session = aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())

    def _new_socket(self, _: object) -> socket.socket:
        connection = socket.socket()
        connection.bind(("127.0.0.1", 0))
        self.port, self.severed = connection.getsockname()[1], False
        return connection

    async def ask(self, kind: Kind, chance: random.Random) -> None:
        report = self._report
        try:
            async with asyncio.timeout(HANG_SECONDS):
                await self._converse(kind, chance)
            report.correct[kind] += 1
        except Refused as error:
            report.refused(f"{kind.pool.model}: {error}")
        except TimeoutError:
            report.fail(f"{kind}: no end after {HANG_SECONDS} s")
        except (aiohttp.ClientError, ConnectionError) as error:
            if self.severed:
                report.events["connections lost with a killed gateway process"] += 1
                return
            report.fail(f"{kind}: the connection broke: {error!r}")
        except Wrong as error:
            report.fail(f"{kind}: {error}")
        except (LookupError, TypeError, ValueError) as error:
            report.fail(f"{kind}: a malformed reply: {error!r}")
        report.ended[kind] += 1

    async def _converse(self, kind: Kind, chance: random.Random) -> None:
        question = kind.question(chance)
        if kind.feature == "chained":
            first = replace(kind.question(chance), stream=False)
            id = json.loads(await self._post(kind, first, store=True))["id"]
            answer = self._judge(kind, first, await self._send("GET", f"{RESPONSES}/{id}"))
            question = replace(question, earlier=(first.text, answer.text))
            reply = await self._post(kind, question, store=True, previous_response_id=id)
        elif kind.feature == "background":
            queued = await self._post(kind, replace(question, stream=False), store=True, background=True)
            reply = await self._follow(f"{RESPONSES}/{json.loads(queued)['id']}", question.stream)
        else:
            reply = await self._post(kind, question)
        self._judge(kind, question, reply)

    async def _follow(self, path: str, stream: bool) -> str:
        if stream:
            return await self._send("GET", f"{path}?stream=true")
        while json.loads(reply := await self._send("GET", path))["status"] in ("queued", "in_progress"):  # noqa: ASYNC110 (polling is the API)
            await asyncio.sleep(0.25)
        return reply

    async def _post(self, kind: Kind, question: Question, **fields: Any) -> str:
        api = APIS[kind.api]
        return await self._send("POST", api.path, api.body(question) | fields)

    async def _send(self, method: str, path: str, body: Json | None = None) -> str:
        async with self.session.request(method, path, json=body) as reply:
            text = await reply.text()
        # Every request is valid, so only a lack of room or of a worker may refuse it.
        if reply.status in (429, 500, 502, 503, 504):
            raise_any_error(json.loads(text))
        if reply.status != 200:
            raise Wrong(f"status {reply.status}: {text[:300]}")
        return text

    def _judge(self, kind: Kind, question: Question, reply: str) -> Answer:
        api, expected, answer = APIS[kind.api], self._expected(kind, question), Answer()
        try:
            if question.stream:
                api.read_stream(reply, answer)
            else:
                api.read_whole(json.loads(reply), answer)
        except Refused:
            if not (
                expected.text.startswith(answer.text) and expected.arguments.startswith(answer.arguments)
            ):
                raise Wrong(f"before an error came {answer}, which does not begin {expected}") from None
            raise
        if (replace(answer, tokens=None) if question.tools else answer) != expected:
            raise Wrong(f"got {answer}, expected {expected}")
        return answer

    def _expected(self, kind: Kind, question: Question) -> Answer:
        if kind.api == "embeddings":
            return self._model.embedding(question)
        if kind.api in ("completions", "generate"):
            return self._model.continuation(question)
        return self._model.chat_answer(question, sees=kind.pool.protocol == "grpc")
