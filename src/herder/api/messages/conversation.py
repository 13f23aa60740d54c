"""The system prompt and turns of a Messages request, read so that equal content gives equal prompts."""

import re
from collections.abc import Callable, Iterator, Mapping

import msgspec

from herder.api.fields import Fields, check_length, invalid, wrong_type
from herder.api.media_options import read_part_options
from herder.api.messages.served_blocks import SERVED_READERS
from herder.api.messages.signatures import thought_in
from herder.api.tool_history import unfold
from herder.core.request import MediaRef, Message, Part, Reasoning, Text, ToolCall
from herder.core.tool_servers import ERROR_PREFIX

_ROLES = ("user", "assistant", "system")
_HINTS = frozenset({"cache_control", "caller", "citations"})
# Claude Code opens its system prompt with this line, and changes it on every request.
_BILLING_HEADER = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\s*", re.IGNORECASE)


def read_conversation(fields: Fields) -> list[Message]:
    messages: list[Message] = []
    if system := _without_billing_header(_read_parts(fields, "system", _TEXT)):
        messages.append(Message("system", system))
    given = fields.required("messages", list)
    check_length("messages", given)
    for index, value in enumerate(given):
        for message in _read_turn(fields.item("messages", index, value)):
            if message.role == "assistant" and not message.parts:
                continue  # What a model that said nothing leaves behind. Templates refuse it.
            if messages and messages[-1].role == message.role and message.role in ("user", "assistant"):
                messages[-1].parts += message.parts
            else:
                messages.append(message)
    messages = unfold(messages)
    if not messages:
        raise invalid("messages", "the conversation has no content")
    return messages


def is_prefill(last: Message) -> bool:
    """Whether the model is to continue this message."""
    return last.role == "assistant" and type(last.parts[-1]) is Text


def _without_billing_header(parts: list[Part]) -> list[Part]:
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Text) and (header := _BILLING_HEADER.match(part.text)):
            kept += _text(part.text[header.end() :])
        else:
            kept.append(part)
    return kept


def _read_turn(turn: Fields) -> list[Message]:
    """Each tool result is a message of its own, before the rest of its turn."""
    role = turn.word("role", _ROLES)
    if role is None or not turn.has("content"):
        raise turn.missing("content" if role else "role")
    messages, parts = [], []
    for kind, block in _blocks(turn, "content"):
        if kind == "tool_result" and role == "user":
            messages.append(_read_result(block))
        else:
            parts += _read_block(kind, block, _BY_ROLE[role])
    turn.close(_HINTS)
    if role == "system":
        parts = _without_billing_header(parts)
    if parts or not (messages or role == "system"):
        messages.append(Message(role, parts))
    return messages


def _blocks(fields: Fields, key: str) -> Iterator[tuple[str, Fields]]:
    content = fields.take(key)
    if type(content) is str:
        content = [{"type": "text", "text": content}]
    elif content is not None and type(content) is not list:
        raise wrong_type(fields.param(key), "a string or an array of content blocks", content)
    for index, value in enumerate(content or ()):
        block = fields.item(key, index, value)
        kind = block.word("type")
        if kind is None:
            raise block.missing("type")
        yield kind, block


_Readers = Mapping[str, Callable[[Fields], list[Part]]]


def _read_block(kind: str, block: Fields, readers: _Readers) -> list[Part]:
    if kind not in readers:
        block.relay_only(f"type={kind:.64}")
        return []
    parts = readers[kind](block)
    block.close(_HINTS)
    return parts


def _read_parts(fields: Fields, key: str, readers: _Readers) -> list[Part]:
    return [part for kind, block in _blocks(fields, key) for part in _read_block(kind, block, readers)]


def _read_result(block: Fields) -> Message:
    call_id = block.required("tool_use_id", str)
    parts = _read_parts(block, "content", _RESULT)
    status = block.word("status")
    if status not in (None, "completed", "failed"):
        block.relay_only("status")
    if block.flag("is_error") or status == "failed":
        if parts and isinstance(parts[0], Text):
            parts[0] = Text(ERROR_PREFIX + parts[0].text)
        else:
            parts.insert(0, Text(ERROR_PREFIX + "the tool failed."))
    block.close(_HINTS)
    return Message("tool", parts, tool_call_id=call_id)


def _text(text: str | None) -> list[Part]:
    return [Text(text)] if text else []


def _read_text(block: Fields) -> list[Part]:
    return _text(block.required("text", str))


def _read_thinking(block: Fields) -> list[Part]:
    signature = block.optional("signature", str) or ""
    text = block.optional("thinking", str) or thought_in(signature)
    return [Reasoning(text)] if text else []


def _read_redacted(block: Fields) -> list[Part]:
    """Only the provider that wrote it could read it, and refusing it would end the conversation."""
    block.take("data")
    return []


def _read_call(block: Fields) -> list[Part]:
    arguments = msgspec.json.encode(block.free_form("input") or {}).decode()
    return [ToolCall(block.required("id", str), block.required("name", str), arguments)]


def _read_image(block: Fields) -> list[Part]:
    source = block.required_child("source")
    kind = source.word("type")
    if kind == "base64":
        media_type = source.required("media_type", str).strip().lower()
        url = f"data:{media_type};base64,{source.required('data', str).strip()}"
    elif kind == "url":
        url = source.required("url", str).strip()
    else:
        source.relay_only(f"type={kind!s:.64}")
        return []
    return [MediaRef("image", url, read_part_options(block, source))]


def _read_document(block: Fields) -> list[Part]:
    source = block.required_child("source")
    kind = source.word("type")
    parts = [*_text(block.optional("title", str)), *_text(block.optional("context", str))]
    _refuse_citations(block)
    if kind == "text":
        return parts + _text(source.required("data", str))
    if kind == "content":
        return parts + _read_parts(source, "content", _PLAIN)
    source.relay_only(f"type={kind!s:.64}")
    return []


def _read_search_result(block: Fields) -> list[Part]:
    _refuse_citations(block)
    heading = f"{block.required('title', str)} ({block.required('source', str)})"
    return [Text(heading), *_read_parts(block, "content", _TEXT)]


def _read_tool_reference(block: Fields) -> list[Part]:
    return _text(f"The tool {block.required('tool_name', str)} is available.")


def _refuse_citations(block: Fields) -> None:
    if (citations := block.child("citations")) and citations.flag("enabled"):
        citations.relay_only("enabled")


_TEXT: _Readers = {"text": _read_text}
_PLAIN: _Readers = {**_TEXT, "image": _read_image}
_USER: _Readers = {**_PLAIN, "document": _read_document, "search_result": _read_search_result}
_RESULT: _Readers = {**_USER, "tool_reference": _read_tool_reference}
_ASSISTANT: _Readers = {
    **_TEXT,
    "thinking": _read_thinking,
    "redacted_thinking": _read_redacted,
    "tool_use": _read_call,
    **SERVED_READERS,
}
_BY_ROLE = {"system": _TEXT, "user": _USER, "assistant": _ASSISTANT}
