"""Tool-call ids, in the shapes that models were trained on."""

import itertools
import re
import secrets
import string
from collections.abc import Callable

import xxhash
from msgspec.structs import replace

from herder.core.request import Message, Request, ToolCall
from herder.formats.parsing.syntax import IdShape

_ALPHABET = string.ascii_letters + string.digits
_SHORT = re.compile(r"[A-Za-z0-9]{9}")
_INDEXED = re.compile(r"functions\..+:([0-9]{1,9})")


def id_maker(shape: IdShape, request: Request, choice: int) -> Callable[[str], str]:
    if shape == "short":
        return lambda name: _short(secrets.randbits(64))
    if shape == "any":
        return lambda name: f"call_{secrets.token_hex(12)}"
    earlier = [part.id for each in request.messages for part in each.parts if isinstance(part, ToolCall)]
    used = [int(match[1]) + 1 for id in earlier if (match := _INDEXED.fullmatch(id))]
    indexes = itertools.count(max([len(earlier), *used]) + choice, request.n)
    return lambda name: f"functions.{name}:{next(indexes)}"


def reshape_ids(messages: list[Message], shape: IdShape) -> list[Message]:
    """Rewrites ids that another model or the client made, in the same way on every turn."""
    renamed: dict[str, str] = {}
    indexes = itertools.count()

    def call(part: ToolCall) -> ToolCall:
        id, index = part.id, next(indexes)
        if shape == "short":
            id = _as_short(id)
        elif not _INDEXED.fullmatch(id):
            id = f"functions.{part.name}:{index}"
        renamed[part.id] = id
        return replace(part, id=id)

    def message(old: Message) -> Message:
        parts = [call(part) if isinstance(part, ToolCall) else part for part in old.parts]
        id = old.tool_call_id
        if id is not None:
            id = _as_short(id) if shape == "short" else renamed.get(id, id)
        return replace(old, parts=parts, tool_call_id=id)

    return messages if shape == "any" else [message(each) for each in messages]


def _as_short(id: str) -> str:
    return id if _SHORT.fullmatch(id) else _short(xxhash.xxh3_64_intdigest(id.encode(errors="replace")))


def _short(number: int) -> str:
    return "".join(_ALPHABET[number // 62**place % 62] for place in range(9))
