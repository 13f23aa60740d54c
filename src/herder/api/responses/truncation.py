"""The order in which `truncation: "auto"` gives up messages."""

from collections.abc import Sequence
from itertools import pairwise

from herder.core.request import Message, ToolCall


def expendable(messages: Sequence[Message]) -> list[range]:
    """Whole turns, oldest first, and then the last turn's steps. No call is parted from its output.

    The opening system messages, the latest user message and the latest step are in none of them.
    """
    first = next((at for at, each in enumerate(messages) if each.role not in ("system", "developer")), 0)
    cuts = [at for at in _safe_cuts(messages) if at >= first]
    turns = [
        at for at in cuts if at == first or (messages[at].role == "user" and messages[at - 1].role != "user")
    ]
    steps = [at for at in cuts if turns and at >= turns[-1] and messages[at].role == "assistant"]
    return [range(start, end) for starts in (turns, steps) for start, end in pairwise(starts)]


def without(messages: Sequence[Message], dropped: Sequence[range]) -> list[Message]:
    gone = {at for each in dropped for at in each}
    return [message for at, message in enumerate(messages) if at not in gone]


def _safe_cuts(messages: Sequence[Message]) -> list[int]:
    """The messages before which every call has had the output that it will get."""
    called = {part.id for message in messages for part in message.parts if isinstance(part, ToolCall)}
    cuts, awaited = [], set[str | None]()
    for at in reversed(range(len(messages))):
        message = messages[at]
        if message.tool_call_id in called:
            awaited.add(message.tool_call_id)
        awaited.difference_update(part.id for part in message.parts if isinstance(part, ToolCall))
        if not awaited:
            cuts.append(at)
    return cuts[::-1]
