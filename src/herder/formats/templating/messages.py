"""Messages and tools in the shape that a template reads."""

from dataclasses import dataclass
from typing import Any

import msgspec

from herder.core.errors import Unsupported
from herder.core.request import MediaRef, Message, Reasoning, Text, Tool, ToolCall


class Anchored(MediaRef, kw_only=True):
    """A media part for which the model has a placeholder."""

    inline: str
    """What stands for it where a template takes only strings."""


@dataclass(frozen=True, kw_only=True)
class MessageStyle:
    """The points on which templates differ."""

    takes_parts: frozenset[str] = frozenset()
    """The roles whose content may be a list of typed parts. Other roles' texts are joined."""
    needs_parts: frozenset[str] = frozenset()
    """The roles whose content must be one."""
    knows_developer: bool = False
    arguments_as_text: bool = False
    calls_need_content: bool = False
    """Whether a message of tool calls alone must have an empty `content`."""


def template_tool(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.definition}


def template_message(message: Message, style: MessageStyle) -> dict[str, Any]:
    role = "system" if message.role == "developer" and not style.knows_developer else message.role
    if (plain := message.plain_text()) is not None and role not in style.needs_parts:
        return {"role": role, "content": plain}
    texts, thoughts, calls = [], [], []
    media: dict[int, str] = {}
    for part in message.parts:
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, Reasoning):
            thoughts.append(part.text)
        elif isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": _arguments(part.arguments, style)}
            calls.append({"id": part.id, "type": "function", "function": function})
        elif isinstance(part, Anchored):
            media[len(texts)] = part.modality
            texts.append(part.inline.removesuffix("\n"))
        else:
            raise Unsupported(
                f"This model is served for text only, not {part.modality} input.", param="messages"
            )

    fields: dict[str, Any] = {"role": role}
    if texts or not calls or style.calls_need_content:
        # Some templates that take parts print the text beside tool calls as it is.
        # Templates know a media part by its type, or by a key of that name.
        several = len(texts) > 1 or media
        if role in style.needs_parts or (several and role in style.takes_parts and not calls):
            fields["content"] = [
                {"type": media[at], media[at]: ""} if at in media else {"type": "text", "text": text}
                for at, text in enumerate(texts or [""])
            ]
        else:
            fields["content"] = "\n".join(texts)
    if thoughts:
        fields["reasoning_content"] = fields["thinking"] = "\n".join(thoughts)
    if calls:
        fields["tool_calls"] = calls
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    if message.name is not None:
        fields["name"] = message.name
    return fields


def parse_arguments(text: str) -> dict[str, Any] | None:
    try:
        parsed = msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _arguments(text: str, style: MessageStyle) -> str | dict[str, Any]:
    if (parsed := parse_arguments(text)) is None:
        # A model wrote this call. Refusing it would fail every later turn of the conversation.
        text, parsed = "{}", {}
    return text if style.arguments_as_text else parsed
