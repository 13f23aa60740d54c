"""Asks an upstream how long a conversation's prompt is."""

import msgspec
from msgspec import Struct

from herder.api.json_body import decode_reply
from herder.api.upstream.base import Json
from herder.api.upstream.dialects import MESSAGES, upstream_for
from herder.core.capabilities import Capabilities
from herder.core.errors import WorkerError
from herder.core.request import Request

MESSAGES_PATH = "/v1/messages/count_tokens"

_OF_MESSAGES = ("messages", "system", "tools", "tool_choice", "thinking", "output_config")
_OF_CHAT = ("messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


class _Count(Struct):
    input_tokens: int | None = None
    count: int | None = None


_COUNT = msgspec.json.Decoder(_Count)


def count_call(request: Request, can: Capabilities) -> tuple[str, Json]:
    """The path, and the body less the model."""
    upstream = upstream_for(request, can)
    body = upstream.body(request, can)
    if upstream is MESSAGES:
        return MESSAGES_PATH, {key: body[key] for key in _OF_MESSAGES if key in body}
    if effort := body.get("reasoning_effort"):
        body["chat_template_kwargs"] |= {"reasoning_effort": effort}
    return "/tokenize", {key: body[key] for key in _OF_CHAT if key in body}


def read_count(body: bytes) -> int:
    reply = decode_reply(body, _COUNT) or _Count()
    count = reply.count if reply.input_tokens is None else reply.input_tokens
    if count is None:
        raise WorkerError("The worker's reply holds no token count")
    return count
