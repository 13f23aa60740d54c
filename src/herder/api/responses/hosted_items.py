"""How a call to an MCP tool is shown as one to a hosted tool.

OpenAI's items have no place for all of a call, so `arguments` and an image's `output` are added for replay.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from herder.api.responses.shapes import Json
from herder.api.tool_history import sources_in
from herder.core.arguments import arguments_of
from herder.core.tool_servers import HostedKind, ToolResult


class Shape(NamedTuple):
    prefix: str
    working: str
    """The event that says that the tool runs."""
    subject: str
    """The usual name of the argument that the item shows."""
    fields: Callable[[str, ToolResult | None], Json]
    """From that argument, and the result if there is one yet."""


def _web_search(query: str, result: ToolResult | None) -> Json:
    action = {"type": "search", "query": query, "queries": [query]}
    if result is None:
        return {"action": action}
    sources = [{"type": "url", "url": url} for url in sources_in(result.text)]
    found = [{"type": "text_result", "snippet": result.for_model}]
    return {"action": action | {"sources": sources}, "results": found}


def _file_search(query: str, result: ToolResult | None) -> Json:
    return {"queries": [query], "results": result and [{"text": result.for_model}]}


def _code(code: str, result: ToolResult | None) -> Json:
    if result is None:
        return {"container_id": "mcp", "code": code, "outputs": None}
    images = [{"type": "image", "url": f"data:{kind};base64,{data}"} for kind, data in result.images]
    return _code(code, None) | {"outputs": [{"type": "logs", "logs": result.for_model}, *images]}


def _image(prompt: str, result: ToolResult | None) -> Json:
    image = result.images[0][1] if result and result.images else None
    return {"revised_prompt": prompt, "result": image, "output": result and result.for_model}


SHAPES: Mapping[HostedKind, Shape] = {
    "web_search": Shape("ws", "searching", "query", _web_search),
    "file_search": Shape("fs", "searching", "query", _file_search),
    "code_interpreter": Shape("ci", "interpreting", "code", _code),
    "image_generation": Shape("ig", "generating", "prompt", _image),
}


def hosted_fields(kind: HostedKind, arguments: str, result: ToolResult | None) -> Json:
    shape, given = SHAPES[kind], arguments_of(arguments) or {}
    subject = next((each for each in (given.get(shape.subject), *given.values()) if type(each) is str), "")
    return {**shape.fields(subject, result), "arguments": arguments}


def hosted_call(kind: HostedKind, item: Json) -> tuple[str, str]:
    """The arguments and the result, from whatever the client has kept of an item."""
    said = [
        *_listed(item.get("queries")),
        *_texts([item.get("action"), item], "query", "code", "revised_prompt"),
    ]
    arguments = item.get("arguments")
    if type(arguments) is not str:
        arguments = msgspec.json.encode({SHAPES[kind].subject: said[0]} if said else {}).decode()
    holders = [item, *_listed(item.get("results")), *_listed(item.get("outputs"))]
    texts = _texts(holders, "output", "snippet", "text", "logs")
    return arguments, "\n".join(texts) if texts else "The result is no longer available."


def _listed(value: object) -> list[Any]:
    return value if type(value) is list else []


def _texts(holders: list[Any], *keys: str) -> list[str]:
    return [each[key] for each in holders if type(each) is dict for key in keys if type(each.get(key)) is str]
