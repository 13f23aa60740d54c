"""A request as the body of a Messages call."""

import re

import msgspec

from herder.api.upstream.base import Json, given, refuse
from herder.api.upstream.parameters import (
    engine_parameters,
    forced_tool,
    offered_tools,
    openai_parameters,
    untranslatable,
)
from herder.core.arguments import arguments_of
from herder.core.capabilities import Capabilities
from herder.core.request import Constraint, MediaRef, Message, Part, Request, Text, Tool, ToolCall

DEFAULT_MAX_TOKENS = 32_000
"""The API demands a limit."""

_SPELLED_OTHERWISE = ("top_k", "continue_final_message", "add_generation_prompt")
_ROLES = {"user": "user", "tool": "user", "assistant": "assistant", "system": "", "developer": ""}
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,", re.IGNORECASE)
_NOT_IN_IDS = re.compile(r"[^A-Za-z0-9_-]")


def messages_body(request: Request, can: Capabilities) -> Json:
    sampling, constraint = request.sampling, request.constraint
    of_engines = [name for name in engine_parameters(request) if name not in _SPELLED_OTHERWISE]
    refuse(request, *untranslatable(request, can), *openai_parameters(request), *of_engines)
    if constraint and constraint.kind == "json_object":
        refuse(request, "json_object (without a schema)")
    effort, thinking = request.templating.reasoning_effort, None
    if effort:
        thinking = {"type": "disabled" if effort == "none" else "adaptive"}
    output = {
        "effort": {"none": None, "minimal": "low"}.get(effort or "", effort),
        "format": constraint and _format(constraint),
    }
    system, turns = _conversation(request)
    fields = {
        "stream": True,
        "max_tokens": DEFAULT_MAX_TOKENS if sampling.max_tokens is None else sampling.max_tokens,
        "system": system or None,
        "messages": turns,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or None,
        "stop_sequences": request.decoding.stop or None,
        "thinking": thinking,
        "output_config": given(output) or None,
    }
    return given(fields) | _tools(request)


def _format(constraint: Constraint) -> Json:
    """It has no field for a description, but the schema has."""
    schema = given({"description": constraint.description}) | msgspec.json.decode(constraint.value)
    return {"type": "json_schema", "schema": schema}


def _conversation(request: Request) -> tuple[list[Json], list[Json]]:
    system: list[Json] = []
    turns: list[Json] = []
    for message in request.messages:
        if message.role not in _ROLES:
            refuse(request, f"the role {message.role[:64]!r}")
        role, blocks = _ROLES[message.role], _blocks(request, message)
        if not role:
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if not turns:
        refuse(request, "a conversation without a user's message")
    if turns[-1]["role"] == "assistant" and not request.templating.continue_final_message:
        # The API would take the last turn for a prefill.
        turns.append({"role": "user", "content": [{"type": "text", "text": "Continue."}]})
    return system, turns


def _blocks(request: Request, message: Message) -> list[Json]:
    blocks = [block for part in message.parts if (block := _block(request, part))]
    if message.role != "tool":
        return blocks
    return [{"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": blocks}]


def _block(request: Request, part: Part) -> Json | None:
    """None for what the API refuses: blank text, and thoughts that it has not signed."""
    if isinstance(part, Text) and part.text.strip():
        return {"type": "text", "text": part.text}
    if isinstance(part, ToolCall):
        arguments = arguments_of(part.arguments) or {}
        return {"type": "tool_use", "id": _id(part.id), "name": part.name, "input": arguments}
    if not isinstance(part, MediaRef):
        return None
    if part.modality != "image":
        refuse(request, f"{part.modality} input")
    source = {"type": "url", "url": part.url}
    if inline := _DATA_URL.match(part.url):
        source = {"type": "base64", "media_type": inline[1].lower(), "data": part.url[inline.end() :]}
    return {"type": "image", "source": source}


def _id(call_id: str | None) -> str:
    return _NOT_IN_IDS.sub("_", call_id or "call")


def _tools(request: Request) -> Json:
    tools = offered_tools(request)
    if not tools:
        return {}
    mode, name = request.tool_choice.mode, forced_tool(request)
    choice: Json = {"type": "tool", "name": name} if name else {"type": "any" if mode == "required" else mode}
    if not request.tool_choice.parallel and mode != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": [_tool(tool) for tool in tools], "tool_choice": choice}


def _tool(tool: Tool) -> Json:
    fields = {
        "name": tool.name,
        "description": tool.definition.get("description"),
        "input_schema": {"type": "object", **tool.parameters},
        "strict": tool.definition.get("strict") or None,
    }
    return given(fields)
