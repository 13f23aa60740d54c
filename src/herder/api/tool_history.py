"""Earlier calls that the gateway ran. The APIs show them within one answer; the model made them in turns."""

import re
from collections.abc import Iterator, Sequence

from herder.core.request import Message, Part, Text, ToolCall
from herder.core.tool_servers import turn_of

MAX_SOURCES = 50
_URL = re.compile(r"""https?://[^\s"'<>\\)\]]{1,2000}""")


class ServedResult(Text):
    """Stands among an assistant's parts until `unfold` makes it a message."""

    call_id: str


def call_id_in(id: str) -> str:
    """The id that the model saw, from that of an item or block."""
    return id.partition("_")[2] or id


def sources_in(text: str) -> list[str]:
    return list(dict.fromkeys(url.rstrip(".,;:") for url in _URL.findall(text)))[:MAX_SOURCES]


def found_tools(names: Sequence[str]) -> str:
    """What the model reads as the result of a tool search."""
    return f"These tools are now available: {', '.join(names)}" if names else "No tools were found."


def unfold(messages: list[Message]) -> list[Message]:
    """Gives each turn a message, followed by its results in the order of its calls."""
    results = {part.call_id: part for each in messages for part in each.parts if type(part) is ServedResult}
    if not results and not any(_served(part) for each in messages for part in each.parts):
        return messages
    unfolded: list[Message] = []
    answers: list[Message] = []
    for message in messages:
        # A turn's calls to the client's own tools come first, so their results do too.
        if message.role != "tool":
            unfolded += answers
            answers = []
        if message.role != "assistant":
            unfolded.append(message)
            continue
        for parts in _turns(message.parts):
            kept = [part for part in parts if not (call := _served(part)) or call.id in results]
            if kept:
                unfolded += [*answers, Message("assistant", kept, message.name)]
                calls = filter(None, map(_served, kept))
                answers = [
                    Message("tool", [Text(results[each.id].text)], each.name, each.id) for each in calls
                ]
    return unfolded + answers


def _served(part: Part) -> ToolCall | None:
    return part if type(part) is ToolCall and part.server is not None else None


def _turns(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """The calls that the gateway runs are the last parts of their turn."""
    turn: list[Part] = []
    for part in parts:
        if type(part) is ServedResult:
            continue
        last, call = _served(turn[-1]) if turn else None, _served(part)
        if last and not (call and turn_of(call.id) == turn_of(last.id)):
            yield turn
            turn = []
        turn.append(part)
    yield turn
