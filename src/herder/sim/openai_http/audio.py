"""Transcription, in vLLM's shapes. The simulator hears its audio as UTF-8 text."""

import base64
import re
from email import message_from_bytes
from typing import Any

import msgspec
from aiohttp import WSMsgType, web

from herder.sim.backend import Backend
from herder.sim.script import RawReply, SimCall

WORD = re.compile(r"\s*\S+")


def form_of(body: bytes, content_type: str) -> dict[str, Any]:
    fields = {}
    for part in message_from_bytes(b"content-type: %b\r\n\r\n%b" % (content_type.encode(), body)).walk():
        name, content = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
        if isinstance(name, str) and isinstance(content, bytes):
            fields[name] = content if part.get_filename() else content.decode()
    return fields


def transcript(form: dict[str, Any], model: str) -> RawReply:
    text = form["file"].decode(errors="replace")
    if form.get("stream") != "true":
        if form.get("response_format") == "text":
            return RawReply([text.encode()], content_type="text/plain")
        whole = {"text": text, "usage": {"type": "duration", "seconds": 1}}
        return RawReply([msgspec.json.encode(whole)], content_type="application/json")
    choices: list[dict[str, Any]] = [{"delta": {"content": word}} for word in WORD.findall(text)]
    choices.append({"delta": {"content": ""}, "finish_reason": "stop"})
    chunks = [{"object": "transcription.chunk", "model": model, "choices": [each]} for each in choices]
    return RawReply([*(b"data: %b\n\n" % msgspec.json.encode(each) for each in chunks), b"data: [DONE]\n\n"])


async def converse(backend: Backend, call: SimCall, socket: web.WebSocketResponse) -> None:
    """A Realtime session. `call.request` gains each event under `events`; binary messages are echoed."""
    heard, sent = b"", 0

    async def send(kind: str, **fields: object) -> None:
        nonlocal sent
        await backend.checkpoint(call, sent)
        await socket.send_json({"type": kind, **fields})
        sent += 1

    await send("session.created")
    async for message in socket:
        if message.type is WSMsgType.BINARY:
            await socket.send_bytes(message.data)
            continue
        call.request.setdefault("events", []).append(event := message.json())
        if event["type"] == "input_audio_buffer.append":
            heard += base64.b64decode(event["audio"])
        elif event["type"] == "input_audio_buffer.commit":
            text, heard = heard.decode(errors="replace"), b""
            for word in (words := WORD.findall(text)):
                await send("transcription.delta", delta=word)
            usage = {"prompt_tokens": len(text), "completion_tokens": len(words)}
            await send("transcription.done", text=text, usage=usage)
