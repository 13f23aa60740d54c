"""The routes that run a named parser over a text."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from herder.core.errors import InvalidRequest
from herder.core.events import PartKind
from herder.core.request import Tool
from herder.formats.parsing.catalog import thought_format, tool_format
from herder.formats.parsing.marked import MarkedGrammar
from herder.formats.parsing.whole import parse
from herder.pipeline.offload import Offload
from herder.server.visit import Access, Route, Visit

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20


class _CallsQuery(msgspec.Struct):
    text: str
    tool_call_parser: str
    tools: list[dict[str, Any]] | None = None


class _ReasoningQuery(msgspec.Struct):
    text: str
    reasoning_parser: str


def parse_routes(offload: Offload) -> list[Route]:
    return [
        Route("POST", "/parse/function_call", partial(_answer, offload, _calls), Access.ADMIN),
        Route("POST", "/parse/reasoning", partial(_answer, offload, _reasoning), Access.ADMIN),
    ]


async def _answer(offload: Offload, work: Callable[[bytes], dict[str, object]], visit: Visit) -> None:
    body = await visit.body()
    if len(body) > MAX_BODY_BYTES:
        message = f"The parse routes take at most {MAX_BODY_BYTES >> 20} MiB"
        raise InvalidRequest(message, status=413, code="payload_too_large")
    # Text that is full of markers takes far longer to parse than to tokenize.
    visit.json(await offload.run(len(body) * 16, partial(work, body)) | {"success": True})


def _calls(body: bytes) -> dict[str, object]:
    query = _decode(body, _CallsQuery)
    grammar = MarkedGrammar(_named(tool_format, query.tool_call_parser, "tool_call_parser"))
    parsed = parse(grammar, query.text, map(_tool, query.tools or ()))
    if not all(call.complete for call in parsed.calls()):
        # This shape cannot say that a call is unfinished.
        return {"remaining_text": query.text, "tool_calls": []}
    return {
        "remaining_text": parsed.text(PartKind.TEXT),
        "tool_calls": [
            {"function": {"name": call.start.name, "arguments": call.text}} for call in parsed.calls()
        ],
    }


def _reasoning(body: bytes) -> dict[str, object]:
    query = _decode(body, _ReasoningQuery)
    thought = _named(thought_format, query.reasoning_parser, "reasoning_parser")
    parsed = parse(MarkedGrammar(None, thought), query.text, thinking=bool(thought and thought.starts_inside))
    return {"normal_text": parsed.text(PartKind.TEXT), "reasoning_text": parsed.text(PartKind.REASONING)}


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=shape)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}", code="invalid_json") from None


def _named(find: Callable[[str], T], name: str, param: str) -> T:
    try:
        return find(name)
    except LookupError as error:
        raise InvalidRequest(str(error), param=param) from None


def _tool(fields: dict[str, Any]) -> Tool:
    definition = fields.get("function", fields)
    if not isinstance(definition, dict) or not isinstance(definition.get("name"), str):
        raise InvalidRequest("Each tool needs a function with a name", param="tools")
    return Tool(definition)
