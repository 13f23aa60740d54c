"""The items of a tool search, and others that bring tools into a conversation."""

from collections.abc import Callable, Mapping

from herder.api.fields import Fields, check_depth
from herder.api.responses.shapes import Json
from herder.api.responses.tools import Toolset


def _read_search(fields: Fields) -> Json:
    call_id = fields.optional("call_id", str)
    execution = fields.word("execution", ("client", "server")) or ("client" if call_id else "server")
    if execution == "client" and not call_id:
        raise fields.missing("call_id")
    return {"call_id": call_id, "execution": execution}


def _read_call(fields: Fields) -> Json:
    check_depth(fields.param("arguments"), arguments := fields.take("arguments"))
    return _read_search(fields) | {"arguments": {} if arguments is None else arguments}


def _read_output(fields: Fields) -> Json:
    return _read_search(fields) | {"tools": Toolset().add(fields)}


def _read_addition(fields: Fields) -> Json:
    return {"role": fields.word("role") or "developer", "tools": Toolset().add(fields)}


SEARCH_KINDS: Mapping[str, tuple[str, Callable[[Fields], Json]]] = {
    "tool_search_call": ("tsc", _read_call),
    "tool_search_output": ("tso", _read_output),
    "additional_tools": ("at", _read_addition),
}
