"""A client that takes little CPU from the gateway: it gathers bytes, and checks the replies afterwards."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import httptools
import msgspec

from benchmarks.processes import MODEL
from herder.sim.answer import expected_text
from herder.sim.tokenizer import SimTokenizer

_TEXT = re.compile(rb'"content": ?"[^"]')


def http_request(path: str, fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


@dataclass(frozen=True)
class Chat:
    """A request, and the right answer to it."""

    wire: bytes
    stream: bool
    text: str
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def of(
        cls,
        content: str | list[dict[str, str]],
        output_tokens: int,
        tokenizer: SimTokenizer,
        *,
        stream: bool = True,
    ) -> "Chat":
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        fields: dict[str, Any] = {"model": MODEL, "messages": messages, "max_tokens": output_tokens}
        if stream:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        wire = http_request("/v1/chat/completions", fields)
        ids = tokenizer.encode_chat(messages)
        return cls(
            wire, stream, expected_text(ids, output_tokens, tokenizer=tokenizer), len(ids), output_tokens
        )

    def with_header(self, line: str) -> "Chat":
        return replace(self, wire=self.wire.replace(b"\r\n", f"\r\n{line}\r\n".encode(), 1))


@dataclass
class Reply:
    chat: Chat
    status: int = 0
    chunks: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """Of each chunk."""
    sent: float = 0.0
    ended: float | None = None

    @property
    def first_byte(self) -> float:
        return self.times[0] if self.times else 0.0

    def token_times(self) -> list[float]:
        """When each event with text came."""
        counts = (len(_TEXT.findall(chunk)) for chunk in self.chunks)
        return [when for when, count in zip(self.times, counts, strict=True) for _ in range(count)]

    def fault(self) -> str | None:
        """What is wrong with it, if anything."""
        body = b"".join(self.chunks)
        if self.ended is None:
            return f"cut off after {len(body)} bytes"
        if self.status != 200:
            return f"status {self.status}: {body[:200]!r}"
        chat = self.chat
        try:
            text, finish_reasons, usage = _read_stream(body) if chat.stream else _read_whole(body)
            counts = usage["prompt_tokens"], usage["completion_tokens"]
        except (LookupError, TypeError, ValueError) as error:
            return f"malformed ({error!r}), ending in {body[-200:]!r}"
        if finish_reasons != ["length"] or counts != (chat.prompt_tokens, chat.output_tokens):
            return f"finish reasons {finish_reasons} and token counts {counts}"
        return None if text == chat.text else f"said {text[:80]!r}..., not {chat.text[:80]!r}..."


def _read_whole(body: bytes) -> tuple[str, list[str], Any]:
    reply = json.loads(body)
    (choice,) = reply["choices"]
    return choice["message"]["content"], [choice["finish_reason"]], reply["usage"]


def _read_stream(body: bytes) -> tuple[str, list[str], Any]:
    *data, done = (line[5:].strip() for line in body.splitlines() if line.startswith(b"data:"))
    if done != b"[DONE]":
        raise ValueError("no [DONE]")
    events = [msgspec.json.decode(each) for each in data]
    choices = [choice for event in events for choice in event["choices"]]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    return (
        text,
        [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        events[-1]["usage"],
    )


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    async def ask(self, reply: Reply) -> None:
        self._reply = reply
        self._done.clear()
        reply.sent = time.monotonic()
        self.transport.write(reply.chat.wire)
        await self._done.wait()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._reply.times.append(time.monotonic())
        self._reply.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()
        self._reply.ended = time.monotonic()
        self._done.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._done.set()


async def send(
    url: str, chats: Sequence[Chat], connections: int, *, ramp: float = 0, limit: float
) -> list[Reply]:
    """Opens the connections evenly over `ramp` seconds. After `limit` seconds it cuts them off."""
    replies = [Reply(chat) for chat in chats]
    rest = iter(replies[connections:])
    address = urlsplit(url)

    async def user(number: int, reply: Reply | None) -> None:
        await asyncio.sleep(ramp * number / connections)
        transport, connection = await asyncio.get_running_loop().create_connection(
            _Connection, str(address.hostname), int(address.port or 80)
        )
        try:
            while reply is not None and not transport.is_closing():
                await connection.ask(reply)
                reply = next(rest, None)
        finally:
            transport.abort()

    users = [asyncio.create_task(user(number, reply)) for number, reply in enumerate(replies[:connections])]
    try:
        await asyncio.wait(users, timeout=limit)
    finally:
        for each in users:
            each.cancel()
        await asyncio.gather(*users, return_exceptions=True)
    return replies


def faults(replies: Sequence[Reply]) -> list[str]:
    return [fault for reply in replies if (fault := reply.fault())]
