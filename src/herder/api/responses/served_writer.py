"""Adds the tool loop's own events to a response."""

from collections.abc import Collection, Sequence

from herder.api.responses.hosted_items import SHAPES, hosted_fields
from herder.api.responses.shapes import Json, new_id
from herder.api.responses.writer import ResponseWriter
from herder.core.tool_servers import ToolResult, ToolSpec, ToolUse


class ServedWriter:
    def __init__(self, writer: ResponseWriter, listed_before: Collection[str]) -> None:
        self._writer = writer
        self._listed_before = listed_before
        self._running: dict[str, int] = {}

    def listed(self, label: str, tools: Sequence[ToolSpec]) -> None:
        if label in self._listed_before:
            return
        item: Json = {
            "type": "mcp_list_tools",
            "id": new_id("mcpl"),
            "server_label": label,
            "tools": [],
            "error": None,
        }
        index = self._writer.add_item(item)
        self._emit(index, ".in_progress")
        self._emit(index, ".completed")
        self._finish(index, {"tools": list(map(_listed, tools))})

    def started(self, use: ToolUse) -> None:
        index = self._running[use.id] = self._writer.add_item(_blank(use))
        self._emit(index, ".in_progress")
        if use.kind is None:
            self._emit(index, "_arguments.delta", delta=use.arguments)
            self._emit(index, "_arguments.done", arguments=use.arguments)
            self._writer.output[index] = self._writer.output[index] | {"arguments": use.arguments}
        else:
            if use.kind == "code_interpreter":
                code = self._writer.output[index]["code"]
                self._emit(index, "_code.delta", delta=code)
                self._emit(index, "_code.done", code=code)
            self._emit(index, f".{SHAPES[use.kind].working}")
        self._writer.events.flush()

    def ended(self, use: ToolUse, result: ToolResult) -> None:
        index, status = self._running.pop(use.id), "failed" if result.failure else "completed"
        if use.kind is None or not result.failure:  # Hosted tools have no event for a failure.
            self._emit(index, f".{status}")
        fields = hosted_fields(use.kind, use.arguments, result) if use.kind else _outcome(result)
        self._finish(index, fields | {"status": status})

    def asked(self, use: ToolUse) -> None:
        item = {"type": "mcp_approval_request", "id": f"mcpr_{use.id}", **_call_fields(use)}
        self._finish(self._writer.add_item(item), {})

    def cut_off(self, use: ToolUse) -> None:
        if use.kind != "image_generation":  # Its item has no such status.
            self._finish(
                self._writer.add_item(_blank(use)), {"arguments": use.arguments, "status": "incomplete"}
            )

    def halted(self) -> None:
        self._writer.incomplete_reason = "max_tool_calls"

    def _emit(self, index: int, suffix: str, **fields: object) -> None:
        item = self._writer.output[index]
        self._writer.events.add(
            f"response.{item['type']}{suffix}", item_id=item["id"], output_index=index, **fields
        )

    def _finish(self, index: int, fields: Json) -> None:
        self._writer.finish_item(index, self._writer.output[index] | fields)
        self._writer.events.flush()


def _listed(tool: ToolSpec) -> Json:
    about = {"description": tool.description, "annotations": tool.annotations}
    return {"name": tool.name, "input_schema": tool.parameters, **about}


def _call_fields(use: ToolUse) -> Json:
    return {"server_label": use.label, "name": use.name, "arguments": use.arguments}


def _blank(use: ToolUse) -> Json:
    if use.kind:
        head = {
            "type": f"{use.kind}_call",
            "id": f"{SHAPES[use.kind].prefix}_{use.id}",
            "status": "in_progress",
        }
        return head | hosted_fields(use.kind, use.arguments, None)
    return {
        "type": "mcp_call",
        "id": new_id("mcp") if use.approved else f"mcp_{use.id}",
        "status": "in_progress",
        **_call_fields(use),
        "arguments": "",
        "approval_request_id": f"mcpr_{use.id}" if use.approved else None,
        "output": None,
        "error": None,
    }


def _outcome(result: ToolResult) -> Json:
    if not result.failure:
        return {"output": result.text}
    return {"error": {"type": "mcp_tool_execution_error", "content": [{"type": "text", "text": result.text}]}}
