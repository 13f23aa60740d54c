"""A request as the body of a Chat Completions or Completions call."""

from collections.abc import Iterator
from itertools import groupby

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
from herder.core.request import Constraint, MediaRef, Message, Part, Reasoning, Request, Text, ToolCall

_ENGINE_EFFORTS = {"none": None, "minimal": "low", "xhigh": "high", "max": "high"}
"""Engines differ in the levels that they take, and all take low, medium and high."""


def chat_body(request: Request, can: Capabilities) -> Json:
    body = _shared(request, can)
    messages = _media_after_results(request.messages) if can.hosted else request.messages
    body["messages"] = [_message(message, can) for message in messages]
    effort = request.templating.reasoning_effort
    if effort and not can.hosted:
        switch = {"enable_thinking": effort != "none"}
        body["chat_template_kwargs"] = switch | body.get("chat_template_kwargs", {})
        effort = _ENGINE_EFFORTS.get(effort, effort)
    limit = "max_completion_tokens" if can.hosted else "max_tokens"
    return body | _tools(request) | given({limit: request.sampling.max_tokens, "reasoning_effort": effort})


def completions_body(request: Request, can: Capabilities) -> Json:
    if request.sampling.logprobs is not None:
        refuse(request, "logprobs")
    prompts = request.prompts
    # An absent limit would mean 16 tokens, and null means none.
    limit = {"max_tokens": request.sampling.max_tokens}
    with_ids: Json = {}
    if request.decoding.token_ids:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        with_ids = {"return_token_ids": True, "stream_options": usage}
    return _shared(request, can) | with_ids | limit | {"prompt": prompts if len(prompts) > 1 else prompts[0]}


def _shared(request: Request, can: Capabilities) -> Json:
    sampling, of_engines = request.sampling, engine_parameters(request)
    refuse(request, *untranslatable(request, can))
    if can.hosted and request.templating.continue_final_message:
        refuse(request, "a final assistant message (prefill)")
    if can.hosted:
        refuse(request, *of_engines)
    if sampling.max_tokens == 0:
        refuse(request, "max_tokens=0")
    fields = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "stop": request.decoding.stop or None,
        "response_format": request.constraint and _response_format(request.constraint),
    }
    return given(fields) | openai_parameters(request) | of_engines


def _response_format(constraint: Constraint) -> Json:
    if constraint.kind == "json_object":
        return {"type": "json_object"}
    schema = msgspec.json.decode(constraint.value)
    spec = given({"name": constraint.name, "description": constraint.description})
    spec |= {"schema": schema, "strict": _is_closed(schema)}
    return {"type": "json_schema", "json_schema": spec}


def _is_closed(schema: object) -> bool:
    """OpenAI enforces a schema whose objects all require exactly their properties, and refuses others."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return False
        if schema.get("additionalProperties") is not False or any(key not in required for key in properties):
            return False
    return all(map(_is_closed, schema.values()))


def _tools(request: Request) -> Json:
    tools = offered_tools(request)
    if not tools:
        return {}
    choice, name = request.tool_choice, forced_tool(request)
    fields: Json = {"tools": [{"type": "function", "function": tool.definition} for tool in tools]}
    if choice.mode != "auto":
        fields["tool_choice"] = {"type": "function", "function": {"name": name}} if name else choice.mode
    if not choice.parallel:
        fields["parallel_tool_calls"] = False
    return fields


def _media_after_results(messages: list[Message]) -> Iterator[Message]:
    """Providers take only text in a tool's result, and nothing between the results of one turn."""
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            yield from group
            continue
        shown: list[Part] = []
        for result in group:
            parts: list[Part] = [part for part in result.parts if not isinstance(part, MediaRef)]
            if media := [part for part in result.parts if isinstance(part, MediaRef)]:
                parts.append(Text("(The attachments follow in the next message.)"))
                shown += [Text(f"The attachments of the tool result {result.tool_call_id}:"), *media]
            yield msgspec.structs.replace(result, parts=parts)
        if shown:
            yield Message("user", shown)


def _message(message: Message, can: Capabilities) -> Json:
    parts = message.parts
    calls = [_call(part) for part in parts if isinstance(part, ToolCall)]
    content: object
    if any(isinstance(part, MediaRef) for part in parts):
        content = [_content_part(part) for part in parts if isinstance(part, Text | MediaRef)]
    else:
        content = "\n".join(part.text for part in parts if isinstance(part, Text))
    thought = None if can.hosted else "\n".join(part.text for part in parts if isinstance(part, Reasoning))
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        "name": message.name,
        "reasoning": thought or None,
        "reasoning_content": thought or None,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
    }
    return given(fields)


def _content_part(part: Text | MediaRef) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    kind = f"{part.modality}_url"
    return {"type": kind, kind: {"url": part.url, **(part.options or {})}}


def _call(call: ToolCall) -> Json:
    # A model wrote a malformed call. Sending it on would fail every later turn of the conversation.
    arguments = "{}" if arguments_of(call.arguments) is None else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
