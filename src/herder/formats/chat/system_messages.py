"""Moves system messages that a template would lose, or would lift out of their place."""

from msgspec.structs import replace

from herder.core.request import Message, Part, Text

_SYSTEM_ROLES = ("system", "developer")
_HOSTS = ("user", "tool")


def opening_count(messages: list[Message]) -> int:
    return next((at for at, each in enumerate(messages) if each.role not in _SYSTEM_ROLES), len(messages))


def merge_opening(messages: list[Message]) -> list[Message]:
    """Makes one system message of those that open the conversation."""
    count = opening_count(messages)
    if count < 2:
        return messages
    parts: list[Part] = []
    for message in messages[:count]:
        parts = _joined(parts, message.parts)
    return [replace(messages[0], parts=parts), *messages[count:]]


def fold(messages: list[Message], start: int) -> list[Message]:
    """Joins each system message from `start` on to the user's message or tool's result next to it.

    Where one goes depends only on its neighbours, so each turn's prompt extends the last.
    """
    folded = messages[:start]
    waiting: list[Part] = []
    for message in messages[start:]:
        if message.role in _SYSTEM_ROLES:
            if not waiting and folded and folded[-1].role in _HOSTS:
                folded[-1] = replace(folded[-1], parts=_joined(folded[-1].parts, message.parts))
            else:
                waiting = _joined(waiting, message.parts)
            continue
        if waiting and message.role in _HOSTS:
            message = replace(message, parts=_joined(waiting, message.parts))
        elif waiting:
            folded.append(Message("user", waiting))
        waiting = []
        folded.append(message)
    return [*folded, Message("user", waiting)] if waiting else folded


def into_last_question(messages: list[Message]) -> list[Message]:
    """Joins the opening system messages to the start of the last user's message."""
    count = opening_count(messages)
    last = max((at for at, each in enumerate(messages) if each.role == "user"), default=count)
    return [*messages[count:last], *fold([*messages[:count], *messages[last:]], 0)]


def alternate(messages: list[Message]) -> list[Message]:
    """Joins each user's message to the user's message or tool's result right before it."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "user" and turns and turns[-1].role in _HOSTS:
            turns[-1] = replace(turns[-1], parts=_joined(turns[-1].parts, message.parts))
        else:
            turns.append(message)
    return turns


def _joined(first: list[Part], second: list[Part]) -> list[Part]:
    if first and second and isinstance(first[-1], Text) and isinstance(second[0], Text):
        return [*first[:-1], Text(f"{first[-1].text}\n\n{second[0].text}"), *second[1:]]
    return [*first, *second]
