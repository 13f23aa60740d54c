"""Reads items as leniently as clients write them, into the strict form that is stored and listed."""

from collections.abc import Callable, Mapping

import msgspec

from herder.api.fields import Fields, check_depth, check_length, invalid, quoted, wrong_type
from herder.api.responses import compaction
from herder.api.responses.content import is_part, read_content, text_part
from herder.api.responses.search_items import SEARCH_KINDS
from herder.api.responses.served_items import SERVED_KINDS
from herder.api.responses.shapes import Json, new_id, unpack_text, unsupported

MAX_ITEMS = 65_536
MAX_ID_LENGTH = 256
REFERENCE = "item_reference"
_ROLES = ("user", "assistant", "system", "developer")
_HINTS = frozenset({"parsed_arguments", "created_by", "caller", "provider_data"})


def read_items(fields: Fields, key: str) -> list[Json]:
    """Each has an id of its own. An `item_reference` stands for a stored item, until that is looked up."""
    given = fields.take(key)
    if given is None:
        return []
    if type(given) is str:
        return [_user_message(given)]
    if type(given) is not list:
        raise wrong_type(fields.param(key), "a string or an array of items", given)
    if given:
        check_length(fields.param(key), given, MAX_ITEMS)
    items, ids = [], set()
    for index, value in enumerate(given):
        item = _user_message(value) if type(value) is str else _read_item(fields.item(key, index, value))
        if item["id"] in ids and item["type"] != REFERENCE:
            item = renamed(item)
        ids.add(item["id"])
        items.append(item)
    return items


def renamed(item: Json) -> Json:
    return item | {"id": new_id(KINDS[item["type"]][0])}


def _user_message(text: str) -> Json:
    content = [text_part(text, "user")]
    return {"type": "message", "id": new_id("msg"), "status": "completed", "role": "user", "content": content}


def _read_item(fields: Fields) -> Json:
    kind = fields.word("type") or (REFERENCE if fields.values.keys() == {"id"} else "message")
    id = (fields.optional("id", str) or "").strip()
    if len(id) > MAX_ID_LENGTH or not id.isprintable():
        raise invalid(fields.param("id"), f"expected at most {MAX_ID_LENGTH} printable characters")
    if kind == REFERENCE:
        if not id:
            raise fields.missing("id")
        return {"type": kind, "id": id}
    if kind not in KINDS:
        raise unsupported(fields.param("type"), f"items of type {quoted(kind)} are not served here")
    prefix, read = KINDS[kind]
    status = "incomplete" if fields.word("status") == "incomplete" else "completed"
    item = {"type": kind, "id": id or new_id(prefix), "status": status, **read(fields)}
    fields.close(_HINTS)
    return item


def _read_message(fields: Fields) -> Json:
    role = fields.word("role", _ROLES)
    if role is None:
        raise fields.missing("role")
    if role != "assistant" and not fields.has("content"):
        raise fields.missing("content")
    message = {"role": role, "content": read_content(fields, "content", role)}
    if (phase := fields.word("phase")) in ("commentary", "final_answer"):
        message["phase"] = phase
    return message


def _read_reasoning(fields: Fields) -> Json:
    summary, content = _read_texts(fields, "summary"), _read_texts(fields, "content")
    if packed := unpack_text(fields.optional("encrypted_content", str) or ""):
        content = [packed]
    return {
        "summary": [{"type": "summary_text", "text": text} for text in summary],
        "content": [{"type": "reasoning_text", "text": text} for text in content],
    }


def _read_texts(fields: Fields, key: str) -> list[str]:
    if type(fields.values.get(key)) is str:
        return [fields.required(key, str)]
    return [part.required("text", str) for part in fields.children(key)]


def _read_call(fields: Fields) -> Json:
    call = {"call_id": fields.required("call_id", str), "name": fields.required("name", str)}
    if namespace := fields.optional("namespace", str):
        call["namespace"] = namespace
    return call


def _read_function_call(fields: Fields) -> Json:
    return _read_call(fields) | {"arguments": _read_json_text(fields, "arguments", "{}")}


def _read_custom_call(fields: Fields) -> Json:
    return _read_call(fields) | {"input": fields.optional("input", str) or ""}


def _read_output(fields: Fields) -> Json:
    call_id = fields.required("call_id", str)
    output = fields.values.get("output")
    if is_part(output):
        output = fields.values["output"] = [output]
    if type(output) is list and _are_parts(output):
        return {"call_id": call_id, "output": read_content(fields, "output", "tool")}
    return {"call_id": call_id, "output": _read_json_text(fields, "output", "")}


def _are_parts(values: list[object]) -> bool:
    others = [each for each in values if type(each) is not str]
    typed = bool(others) and all(type(each) is dict and "type" in each for each in others)
    return typed and (len(others) == len(values) or any(map(is_part, others)))


def _read_json_text(fields: Fields, key: str, default: str) -> str:
    """Clients often pass the value itself where its JSON text belongs."""
    value = fields.take(key)
    if value is None:
        return default
    if type(value) is str:
        return value
    check_depth(fields.param(key), value)
    return msgspec.json.encode(value).decode()


KINDS: Mapping[str, tuple[str, Callable[[Fields], Json]]] = {
    "message": ("msg", _read_message),
    "reasoning": ("rs", _read_reasoning),
    "function_call": ("fc", _read_function_call),
    "function_call_output": ("fco", _read_output),
    "custom_tool_call": ("ctc", _read_custom_call),
    "custom_tool_call_output": ("ctco", _read_output),
    compaction.KIND: (compaction.ID_PREFIX, compaction.read_compaction),
    **SEARCH_KINDS,
    **SERVED_KINDS,
}
"""Each kind's id prefix and reader. `transcript.REPLAYS` says what the model sees of it."""
