"""Turns items into the messages that a model reads."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from herder.api.responses import compaction
from herder.api.responses.content import as_parts
from herder.api.responses.served_items import SERVED_KINDS, ServedHistory
from herder.api.responses.shapes import Json
from herder.api.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH, flat_name, names_in
from herder.api.tool_history import found_tools, unfold
from herder.core.request import Message, Part, Reasoning, Text, ToolCall


class Transcript:
    """The reasoning, text and calls of one turn are separate items, but one assistant message."""

    def __init__(self, items: Sequence[Json]) -> None:
        self.messages: list[Message] = []
        self.answered = {item["call_id"] for item in items if item["type"].endswith("_output")}
        self.served = ServedHistory(items)
        self._names: dict[str, str] = {}
        self._recap: Message | None = None

    def tell(self, role: str, parts: list[Part]) -> None:
        if role == "user" and self.messages and self.messages[-1] is self._recap:
            self.messages[-1].parts += (Text("\n\n"), *parts)
        else:
            self.messages.append(Message(role, parts))

    def recap(self, summary: str) -> None:
        """It joins the user's messages around it, since some templates demand that roles alternate."""
        parts: list[Part] = [Text(summary)]
        while self.messages and self.messages[-1].role == "user":
            parts[:0] = (*self.messages.pop().parts, Text("\n\n"))
        self._recap = Message("user", parts)
        self.messages.append(self._recap)

    def say(self, *parts: Part) -> None:
        if self.messages and self.messages[-1].role == "assistant":
            self.messages[-1].parts += parts
        else:
            self.messages.append(Message("assistant", list(parts)))

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self._names[call_id] = name
        self.say(ToolCall(call_id, name, arguments))

    def result(self, call_id: str, parts: list[Part]) -> None:
        self.messages.append(Message("tool", parts, self._names.get(call_id), call_id))


def as_messages(instructions: str | None, items: Sequence[Json]) -> list[Message]:
    transcript = Transcript(items)
    if instructions:
        transcript.messages.append(Message("system", [Text(instructions)]))
    for item in items:
        REPLAYS[item["type"]](transcript, item)
    return unfold(transcript.messages)


def _message(transcript: Transcript, item: Json) -> None:
    parts = as_parts(item["content"])
    if item["role"] != "assistant":
        transcript.tell(item["role"], parts)
    elif said := [part for part in parts if part != Text("")]:  # Templates refuse an empty answer.
        transcript.say(*said)


def _reasoning(transcript: Transcript, item: Json) -> None:
    if text := "\n\n".join(part["text"] for part in item["content"] or item["summary"]):
        transcript.say(Reasoning(text))


def _call(transcript: Transcript, item: Json) -> None:
    if item["status"] != "completed" and item["call_id"] not in transcript.answered:
        return  # It was cut off, and nobody ran it.
    arguments = item.get("arguments")
    if arguments is None:
        arguments = msgspec.json.encode({CUSTOM_ARGUMENT: item["input"]}).decode()
    transcript.call(item["call_id"], flat_name(item.get("namespace"), item["name"]), arguments)


def _output(transcript: Transcript, item: Json) -> None:
    transcript.result(item["call_id"], as_parts(item["output"]))


def _search(transcript: Transcript, item: Json) -> None:
    if item["execution"] == "client":
        given = item["arguments"]
        arguments = given if type(given) is str else msgspec.json.encode(given).decode()
        _call(transcript, item | {"name": TOOL_SEARCH, "arguments": arguments})


def _found(transcript: Transcript, item: Json) -> None:
    if item["execution"] == "client":
        transcript.result(item["call_id"], [Text(found_tools(names_in(item["tools"])))])


def _served(transcript: Transcript, item: Json) -> None:
    if parts := transcript.served.parts(item):
        transcript.say(*parts)


REPLAYS: Mapping[str, Callable[[Transcript, Json], None]] = {
    "message": _message,
    "reasoning": _reasoning,
    "function_call": _call,
    "function_call_output": _output,
    "custom_tool_call": _call,
    "custom_tool_call_output": _output,
    "tool_search_call": _search,
    "tool_search_output": _found,
    compaction.KIND: lambda transcript, item: transcript.recap(compaction.summary_in(item)),
    "additional_tools": lambda transcript, item: None,
    **dict.fromkeys(SERVED_KINDS, _served),
}
