"""The blocks of tools that the gateway runs, written and read back."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from herder.api.fields import Fields
from herder.api.messages.served_tools import HOSTED
from herder.api.messages.signatures import signature, thought_in
from herder.api.tool_history import ServedResult, call_id_in, found_tools, sources_in
from herder.core.arguments import arguments_of
from herder.core.request import Part, ToolCall
from herder.core.tool_servers import ERROR_PREFIX, HostedTool, ToolResult, ToolSpec, ToolUse

Json = dict[str, object]

_NAMES: Mapping[str, str] = {kind: name for name, kind in HOSTED.items()}
_SEARCH_ERRORS = {"error": "unavailable", "bad_call": "invalid_tool_input", "limit": "max_uses_exceeded"}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


class ServedBlocks:
    def __init__(self, add_block: Callable[[Json], None], hosted: Sequence[HostedTool]) -> None:
        self._add_block = add_block
        self._hosted = {tool.kind for tool in hosted}
        self.paused = False

    def listed(self, label: str, tools: Sequence[ToolSpec]) -> None:
        """Clients of this API do not expect a listing."""

    def started(self, use: ToolUse) -> None:
        if use.label in self._hosted:
            block: Json = {"type": "server_tool_use", "id": f"srvtoolu_{use.id}", "name": _NAMES[use.label]}
        else:
            block = {
                "type": "mcp_tool_use",
                "id": f"mcptoolu_{use.id}",
                "name": use.name,
                "server_name": use.label,
            }
        self._add_block(block | {"input": arguments_of(use.arguments) or {}})

    def ended(self, use: ToolUse, result: ToolResult) -> None:
        if use.label in self._hosted:
            content = _search_content(result) if use.label == "web_search" else _code_content(result)
            kind = f"{_NAMES[use.label]}_tool_result"
            self._add_block({"type": kind, "tool_use_id": f"srvtoolu_{use.id}", "content": content})
        else:
            outcome = {"is_error": bool(result.failure), "content": _mcp_content(result)}
            self._add_block({"type": "mcp_tool_result", "tool_use_id": f"mcptoolu_{use.id}", **outcome})

    def asked(self, use: ToolUse) -> None:
        """The API has no approvals."""

    def cut_off(self, use: ToolUse) -> None:
        """A block cannot be marked as unfinished, so the stop reason alone tells of it."""

    def halted(self) -> None:
        self.paused = True


def _mcp_content(result: ToolResult) -> list[Json]:
    sources = [{"type": "base64", "media_type": kind, "data": data} for kind, data in result.images]
    images: list[Json] = [
        {"type": "image", "source": each} for each in sources if each["media_type"] in _IMAGE_TYPES
    ]
    return [{"type": "text", "text": result.text}, *images]


def _search_content(result: ToolResult) -> object:
    """A result has no place for text but `encrypted_content`, so the first carries all of it."""
    if result.failure:
        return {"type": "web_search_tool_result_error", "error_code": _SEARCH_ERRORS[result.failure]}
    return [
        {
            "type": "web_search_result",
            "url": url,
            "title": url,
            "encrypted_content": signature("" if index else result.text),
        }
        for index, url in enumerate(sources_in(result.text) or [""])
    ]


def _code_content(result: ToolResult) -> Json:
    stdout, stderr = ("", result.text) if result.failure else (result.text, "")
    code = int(bool(result.failure))
    return {
        "type": "code_execution_result",
        "stdout": stdout,
        "stderr": stderr,
        "return_code": code,
        "content": [],
    }


def _read_use(block: Fields) -> list[Part]:
    name, server = block.required("name", str), block.optional("server_name", str)
    if server is None:
        name = server = HOSTED.get(name, name)
    arguments = msgspec.json.encode(block.free_form("input") or {}).decode()
    return [ToolCall(call_id_in(block.required("id", str)), name, arguments, server)]


def _result(block: Fields, text: str, failed: bool) -> list[Part]:
    return [ServedResult(ERROR_PREFIX * failed + text, call_id_in(block.required("tool_use_id", str)))]


def _read_mcp_result(block: Fields) -> list[Part]:
    if type(block.values.get("content")) is str:
        return _result(block, block.required("content", str), block.flag("is_error"))
    texts = [each.optional("text", str) for each in block.children("content")]
    return _result(block, "\n".join(filter(None, texts)), block.flag("is_error"))


def _read_search_result(block: Fields) -> list[Part]:
    if type(block.values.get("content")) is dict:
        return _result(block, block.required_child("content").required("error_code", str), failed=True)
    found = list(block.children("content"))
    text = "".join(thought_in(each.optional("encrypted_content", str) or "") for each in found)
    titles = (
        f"{each.optional('title', str) or ''} {each.optional('url', str) or ''}".strip() for each in found
    )
    return _result(block, text or "\n".join(titles), failed=False)


def _read_code_result(block: Fields) -> list[Part]:
    content = block.required_child("content")
    stdout, stderr, error = (content.optional(key, str) or "" for key in ("stdout", "stderr", "error_code"))
    return _result(block, stdout + stderr + error, bool(error or content.optional("return_code", int)))


def _read_found_tools(block: Fields) -> list[Part]:
    content = block.required_child("content")
    if error := content.optional("error_code", str):
        return _result(block, error, failed=True)
    names = [each.required("tool_name", str) for each in content.children("tool_references")]
    return _result(block, found_tools(names), failed=False)


SERVED_READERS: Mapping[str, Callable[[Fields], list[Part]]] = {
    "mcp_tool_use": _read_use,
    "server_tool_use": _read_use,
    "mcp_tool_result": _read_mcp_result,
    "web_search_tool_result": _read_search_result,
    "code_execution_tool_result": _read_code_result,
    "tool_search_tool_result": _read_found_tools,
}
