"""The items of tools that the gateway runs, as clients send them back and as the model reads them again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from herder.api.fields import Fields, check_depth, invalid, quoted
from herder.api.responses.hosted_items import SHAPES, hosted_call
from herder.api.responses.shapes import Json
from herder.api.tool_history import ServedResult, call_id_in
from herder.core.request import Part, ToolCall
from herder.core.tool_servers import ERROR_PREFIX, ToolUse

_HOSTED = {f"{kind}_call": kind for kind in SHAPES}


def _read_use(fields: Fields) -> Json:
    return {key: fields.required(key, str) for key in ("server_label", "name", "arguments")}


def _read_call(fields: Fields) -> Json:
    check_depth(fields.param("error"), error := fields.take("error"))
    call = _read_use(fields) | {key: fields.optional(key, str) for key in ("output", "approval_request_id")}
    return call | {"error": error} | ({"status": "failed"} if error else {})


def _read_listing(fields: Fields) -> Json:
    check_depth(fields.param("tools"), tools := fields.optional("tools", list) or [])
    label, error = fields.required("server_label", str), fields.optional("error", str)
    return {"server_label": label, "tools": tools, "error": error}


def _read_answer(fields: Fields) -> Json:
    return {
        "approval_request_id": fields.required("approval_request_id", str).strip(),
        "approve": fields.required("approve", bool),
        "reason": fields.optional("reason", str),
    }


def _read_hosted(fields: Fields) -> Json:
    kept, fields.values = fields.values, {}
    check_depth(fields.param("type"), kept)
    return kept


SERVED_KINDS: Mapping[str, tuple[str, Callable[[Fields], Json]]] = {
    "mcp_list_tools": ("mcpl", _read_listing),
    "mcp_call": ("mcp", _read_call),
    "mcp_approval_request": ("mcpr", _read_use),
    "mcp_approval_response": ("mcpa", _read_answer),
    **{name: (SHAPES[kind].prefix, _read_hosted) for name, kind in _HOSTED.items()},
}


class ServedHistory:
    """An approved call is replayed where it was asked for, beside the other calls of its turn."""

    def __init__(self, items: Sequence[Json]) -> None:
        self.listed: set[str] = set()
        self._requests: dict[str, Json] = {}
        self._answers: dict[str, Json] = {}
        self._runs: dict[str, Json] = {}
        for item in items:
            kind = item["type"]
            if kind == "mcp_list_tools":
                self.listed.add(item["server_label"])
            elif kind == "mcp_approval_request":
                self._requests[item["id"]] = item
            elif kind == "mcp_approval_response":
                self._answers[item["approval_request_id"]] = item
            elif kind == "mcp_call" and item["approval_request_id"]:
                self._runs.setdefault(item["approval_request_id"], item)

    def approved(self) -> list[ToolUse]:
        """The calls that have yet to run."""
        uses = []
        for id, answer in self._answers.items():
            if id in self._runs:
                continue
            if id not in self._requests:
                raise invalid("input", f"there is no 'mcp_approval_request' with the id {quoted(id)}")
            if answer["approve"]:
                label, name, arguments = (
                    self._requests[id][key] for key in ("server_label", "name", "arguments")
                )
                uses.append(
                    ToolUse(id=call_id_in(id), label=label, name=name, arguments=arguments, approved=True)
                )
        return uses

    def parts(self, item: Json) -> list[Part]:
        kind, id = item["type"], call_id_in(item["id"])
        if kind in _HOSTED and item["status"] != "incomplete":
            arguments, text = hosted_call(hosted := _HOSTED[kind], item)
            return [ToolCall(id, hosted, arguments, hosted), ServedResult(text, id)]
        result = None
        if kind == "mcp_approval_request":
            result = self._outcome(item["id"])
        elif kind == "mcp_call" and item["approval_request_id"] not in self._requests:
            result = _result_of(item)
        if result is None:
            return []
        return [ToolCall(id, item["name"], item["arguments"], item["server_label"]), ServedResult(result, id)]

    def _outcome(self, request_id: str) -> str | None:
        if run := self._runs.get(request_id):
            result = _result_of(run)
            return f"{ERROR_PREFIX}The call was interrupted." if result is None else result
        if (answer := self._answers.get(request_id)) is None:
            return None
        if answer["approve"]:
            return ""
        return f"{ERROR_PREFIX}The user declined this call. {answer['reason'] or ''}".strip()


def _result_of(call: Json) -> str | None:
    return ERROR_PREFIX + _words(call["error"]) if call["error"] else call["output"]


def _words(error: Any) -> str:
    if type(error) is dict and (
        inner := next(filter(error.__contains__, ("content", "text", "message")), None)
    ):
        return _words(error[inner])
    if type(error) is list:
        return "\n".join(map(_words, error))
    return error if type(error) is str else msgspec.json.encode(error).decode()
