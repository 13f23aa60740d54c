"""The conversation of a chat request."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from herder.api.fields import Fields, check_depth, check_length, invalid, wrong_type
from herder.api.media_options import read_part_options
from herder.core.request import MediaRef, Message, Part, Reasoning, Text, ToolCall

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "function"})
_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint", "annotations", "detail", "uuid", "signature"})
_MESSAGE_RELAY_ONLY = {"audio": None, "tools": None, "task": None}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KEYS: Mapping[str, Literal["image", "video", "audio"]] = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
}


def read_messages(fields: Fields) -> list[Message]:
    given = fields.required("messages", list)
    check_length("messages", given)
    messages = []
    legacy_call_id = None
    for index, value in enumerate(given):
        # Most of a long conversation is plain, and needs none of the closer reading.
        if (
            type(value) is dict
            and len(value) == 2
            and type(text := value.get("content")) is str
            and (role := value.get("role")) in ("user", "assistant", "system")
        ):
            messages.append(Message(role, [Text(text)]))
            continue
        item = fields.item("messages", index, value)
        role = _read_role(item)
        if role == "user" and not item.has("content"):
            raise item.missing("content")
        message = Message(role, _read_content(item))
        if item.values:
            _read_details(item, message)
            if function := item.child("function_call"):
                # Legacy calls have no id. Templates want one, some of exactly nine letters and digits.
                legacy_call_id = f"call{index:05d}"
                message.parts.append(_read_call(legacy_call_id, function))
            item.close(_HINTS, _MESSAGE_RELAY_ONLY)
        if message.role == "function":
            message.role, message.tool_call_id = "tool", legacy_call_id
        messages.append(message)
    return messages


def _read_role(item: Fields) -> str:
    role = item.required("role", str)
    if role in _ROLES:
        return role
    word = role.strip().lower()
    if not word:
        raise invalid(item.param("role"), "expected a role such as 'user', but got an empty string")
    return word if word in _ROLES else role


def _read_details(item: Fields, message: Message) -> None:
    message.name = item.optional("name", str)
    message.tool_call_id = item.optional("tool_call_id", str)
    reasoning = item.optional("reasoning", str)
    if reasoning := item.optional("reasoning_content", str) or reasoning:
        message.parts.insert(0, Reasoning(reasoning))
    if refusal := item.optional("refusal", str):
        message.parts.append(Text(refusal))
    for call in item.children("tool_calls"):
        if call.word("type") not in ("function", None):
            call.relay_only("type")
            continue
        message.parts.append(_read_call(call.optional("id", str) or "", call.required_child("function")))
        call.close(hints=("index",))


def _read_call(call_id: str, function: Fields) -> ToolCall:
    name = function.required("name", str)
    arguments = function.take("arguments")
    if type(arguments) is not str:
        check_depth(function.param("arguments"), arguments)
        arguments = "{}" if arguments is None else msgspec.json.encode(arguments).decode()
    function.close(hints=("parsed_arguments",))
    return ToolCall(call_id, name, arguments)


def _read_content(item: Fields) -> list[Part]:
    content = item.take("content")
    if type(content) is str:
        return [Text(content)]
    if content is None:
        return []
    if type(content) is not list:
        raise wrong_type(item.param("content"), "a string or an array of content parts", content)
    parts = (
        Text(value) if type(value) is str else _read_part(item.item("content", index, value))
        for index, value in enumerate(content)
    )
    return [part for part in parts if part is not None]


def _read_part(fields: Fields) -> Part | None:
    # vLLM takes a part without `type` by the key that it has.
    kind = fields.word("type") or next((key for key in ("text", *_MEDIA_KEYS) if fields.has(key)), None)
    part: Part
    if kind is None:
        raise fields.missing("type")
    if kind in _TEXT_KEYS:
        part = Text(fields.required(_TEXT_KEYS[kind], str))
    elif kind == "thinking":
        part = Reasoning(fields.required("thinking", str))
    elif kind in _MEDIA_KEYS:
        part = _read_media(fields, kind)
    elif kind == "input_image" and fields.has("image_url"):
        part = _read_media(fields, "image_url")
    elif kind == "input_audio":
        audio = fields.required_child("input_audio")
        data = audio.required("data", str)
        part = MediaRef("audio", f"data:audio/{audio.word('format') or 'wav'};base64,{data}")
        audio.close()
    else:
        fields.relay_only("type")
        return None
    fields.close(_HINTS)
    return part


def _read_media(fields: Fields, key: str) -> MediaRef:
    source = None if type(fields.values.get(key)) is str else fields.required_child(key)
    url = source.required("url", str) if source else fields.required(key, str)
    options = read_part_options(fields, source)
    if source:
        source.close(_HINTS)
    return MediaRef(_MEDIA_KEYS[key], url.strip(), options)
