"""One question in each API, and the text and usage of its answer, streamed or not."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

from tests.api.responses.legality import check_stream, parse_stream
from tests.media.samples import data_url
from tests.server.responses.agent import text_of
from tests.server.rig import events_of, streamed_text

TOKENS = 16


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Api:
    path: str
    body: Callable
    """Takes the text, and a PNG or None."""
    read: Callable
    takes_images: bool = True

    async def ask(self, client, text, stream, image=None, **fields):
        """The answer, or the status and the error's message."""
        body = {"model": "sim", "stream": stream} | self.body(text, image) | fields
        if stream and "completions" in self.path:
            body["stream_options"] = {"include_usage": True}
        reply = await client.post(self.path, body)
        return (
            self.read(reply, stream)
            if reply.status == 200
            else (reply.status, reply.data["error"]["message"])
        )


def _chat(text, image):
    shown = [{"type": "image_url", "image_url": {"url": data_url(image)}}] if image else []
    content = [*shown, {"type": "text", "text": text}] if image else text
    return {"messages": [{"role": "user", "content": content}], "max_tokens": TOKENS}


def _responses(text, image):
    shown = [{"type": "input_image", "image_url": data_url(image)}] if image else []
    content = [*shown, {"type": "input_text", "text": text}]
    return {"input": [{"role": "user", "content": content}], "max_output_tokens": TOKENS}


def _messages(text, image):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image or b"").decode()}
    content = [{"type": "image", "source": source}] * bool(image) + [{"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": TOKENS}


def _read_openai(reply, stream):
    if stream:
        events = events_of(reply.raw)
        assert events[-1] == "[DONE]", reply.raw
        text, usage = streamed_text(events), events[-2]["usage"]
    else:
        choice, usage = reply.data["choices"][0], reply.data["usage"]
        text = choice["text"] if "text" in choice else choice["message"]["content"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Answer(text, usage["prompt_tokens"], usage["completion_tokens"], cached)


def _read_generate(reply, stream):
    last = events_of(reply.raw)[-2] if stream else reply.data
    meta = last["meta_info"]
    return Answer(last["text"], meta["prompt_tokens"], meta["completion_tokens"], meta["cached_tokens"])


def _read_responses(reply, stream):
    response = check_stream(parse_stream(reply.raw)) if stream else reply.data
    usage = response["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    return Answer(text_of(response), usage["input_tokens"], usage["output_tokens"], cached)


def _read_messages(reply, stream):
    if stream:
        events = events_of(reply.raw)
        assert events[-1]["type"] == "message_stop", reply.raw
        text = "".join(event.get("delta", {}).get("text", "") for event in events)
        usage = events[0]["message"]["usage"] | events[-2]["usage"]
    else:
        text, usage = "".join(block["text"] for block in reply.data["content"]), reply.data["usage"]
    cached = usage.get("cache_read_input_tokens") or 0
    return Answer(text, usage["input_tokens"] + cached, usage["output_tokens"], cached)


def _generate(text, _):
    return {"text": text, "sampling_params": {"max_new_tokens": TOKENS}}


APIS = {
    "chat": Api("/v1/chat/completions", _chat, _read_openai),
    "completions": Api(
        "/v1/completions", lambda text, _: {"prompt": text, "max_tokens": TOKENS}, _read_openai, False
    ),
    "generate": Api("/generate", _generate, _read_generate, False),
    "responses": Api("/v1/responses", _responses, _read_responses),
    "messages": Api("/v1/messages", _messages, _read_messages),
}
