"""How each API words a question, and how its reply is read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from soak.model import TOOL, Answer, Question

Json = dict[str, Any]
SCHEMA = {"type": "object", "properties": {"words": {"type": "string"}}}
RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")


class Refused(Exception):
    """The gateway ended the request with an error that says so."""


class Wrong(Exception):
    """The gateway did what it never may."""


@dataclass(frozen=True)
class Api:
    path: str
    body: Callable[[Question], Json]
    read_whole: Callable[[Json, Answer], None]
    read_event: Callable[[Json, Answer], None] | None = None
    last_events: tuple[str, ...] = ("[DONE]",)

    def read_stream(self, stream: str, answer: Answer) -> None:
        """Fills in `answer` as it goes, so that what came before an error can be checked too."""
        assert self.read_event
        data = [line[5:].strip() for line in stream.split("\n") if line.startswith("data:")]
        events = [{"type": each} if each == "[DONE]" else json.loads(each) for each in data]
        for position, event in enumerate(events, 1):
            raise_any_error(event)
            if event.get("type") != "[DONE]":
                self.read_event(event, answer)
            if event.get("type") in self.last_events and position == len(events):
                return
        raise Wrong(f"a stream ended with neither its last event nor an error: {stream[-300:]!r}")


def raise_any_error(body: Json) -> None:
    if error := body.get("error"):
        raise Refused(error["message"])


def _basics(question: Question) -> Json:
    return {"model": question.model, "stream": question.stream}


def _openai_basics(question: Question) -> Json:
    usage = {"stream_options": {"include_usage": True}} if question.stream else {}
    return _basics(question) | usage | {"max_tokens": question.tokens}


def _turn(*parts: Json | None) -> list[Json]:
    return [{"role": "user", "content": [part for part in parts if part]}]


def _offered(question: Question, tool: Json) -> Json:
    return {"tools": [tool]} if question.tools else {}


def _chat(question: Question) -> Json:
    picture = question.picture
    shown = {"type": "image_url", "image_url": {"url": picture.url}} if picture else None
    tools = _offered(question, {"type": "function", "function": {"name": TOOL, "parameters": SCHEMA}})
    messages = _turn(shown, {"type": "text", "text": question.text})
    return _openai_basics(question) | tools | {"messages": messages}


def _completions(question: Question) -> Json:
    return _openai_basics(question) | {"prompt": question.text}


def _generate(question: Question) -> Json:
    return _basics(question) | {"text": question.text, "sampling_params": {"max_new_tokens": question.tokens}}


def _responses(question: Question) -> Json:
    shown = {"type": "input_image", "image_url": question.picture.url} if question.picture else None
    tools = _offered(question, {"type": "function", "name": TOOL, "parameters": SCHEMA})
    turn = _turn(shown, {"type": "input_text", "text": question.text})
    return _basics(question) | tools | {"input": turn, "max_output_tokens": question.tokens, "store": False}


def _messages(question: Question) -> Json:
    shown = None
    if picture := question.picture:
        source = {"type": "base64", "media_type": "image/png", "data": picture.base64_png}
        shown = {"type": "image", "source": source}
    tools = _offered(question, {"name": TOOL, "input_schema": SCHEMA})
    turn = _turn(shown, {"type": "text", "text": question.text})
    return _basics(question) | tools | {"messages": turn, "max_tokens": question.tokens}


def _embeddings(question: Question) -> Json:
    return {"model": question.model, "input": question.text}


def _read_openai(body: Json, answer: Answer) -> None:
    for choice in body["choices"]:
        message = choice.get("message") or choice.get("delta") or {}
        answer.text += choice.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or ():
            answer.tool += call["function"].get("name") or ""
            answer.arguments += call["function"].get("arguments") or ""
    if body.get("usage"):
        answer.tokens = body["usage"]["completion_tokens"]


def _read_generate(body: Json, answer: Answer) -> None:
    answer.text, answer.tokens = body["text"], body["meta_info"]["completion_tokens"]


def _read_response(body: Json, answer: Answer) -> None:
    raise_any_error(body)
    if body["status"] not in ("completed", "incomplete"):
        raise Wrong(f"a response ended as {body['status']}")
    for item in body["output"]:
        answer.text += "".join(part["text"] for part in item.get("content", ()))
        answer.tool += item.get("name", "")
        answer.arguments += item.get("arguments", "")
    answer.tokens = body["usage"]["output_tokens"]


def _read_response_event(event: Json, answer: Answer) -> None:
    if event["type"] == "response.output_text.delta":
        answer.text += event["delta"]
    elif event["type"] == "response.function_call_arguments.delta":
        answer.arguments += event["delta"]
    elif event["type"] == "response.output_item.added":
        answer.tool += event["item"].get("name", "")
    elif event["type"] in RESPONSE_ENDS:
        _read_response(event["response"], whole := Answer())
        answer.tokens = whole.tokens
        if whole != answer:
            raise Wrong(f"the deltas gave {answer}, and the last event {whole}")


def _read_message(body: Json, answer: Answer) -> None:
    for block in body["content"]:
        answer.text += block.get("text", "")
        if block["type"] == "tool_use":
            answer.tool += block["name"]
            answer.arguments += json.dumps(block["input"])
    answer.tokens = body["usage"]["output_tokens"]


def _read_message_event(event: Json, answer: Answer) -> None:
    answer.text += event.get("delta", {}).get("text", "")
    answer.arguments += event.get("delta", {}).get("partial_json", "")
    answer.tool += event.get("content_block", {}).get("name", "")
    if event["type"] == "message_delta":
        answer.tokens = event["usage"]["output_tokens"]


def _read_embedding(body: Json, answer: Answer) -> None:
    (item,) = body["data"]
    answer.vector = item["embedding"]


APIS = {
    "chat": Api("/v1/chat/completions", _chat, _read_openai, _read_openai),
    "completions": Api("/v1/completions", _completions, _read_openai, _read_openai),
    "generate": Api("/generate", _generate, _read_generate, _read_generate),
    "responses": Api("/v1/responses", _responses, _read_response, _read_response_event, RESPONSE_ENDS),
    "messages": Api("/v1/messages", _messages, _read_message, _read_message_event, ("message_stop",)),
    "embeddings": Api("/v1/embeddings", _embeddings, _read_embedding),
}
