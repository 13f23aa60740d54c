"""Reads a request to `/v1/responses`."""

from msgspec import Struct
from msgspec.json import encode

from herder.api import parameters
from herder.api.constraints import described, read_constraint
from herder.api.fields import Fields, invalid
from herder.api.media_options import read_media_options
from herder.api.responses.items import read_items
from herder.api.responses.shapes import Json, read_metadata, unsupported
from herder.api.responses.tools import Toolset
from herder.api.sampling import read_decoding, read_sampling, read_token_limit
from herder.core.request import Constraint, Request, Templating

MAX_TOP_LOGPROBS = 20
LOGPROBS = "message.output_text.logprobs"
ENCRYPTED_REASONING = "reasoning.encrypted_content"

HINTS = parameters.HINTS | {"stream_options", "client_metadata", "background_options", "storage_routing"}
REFUSED = {**parameters.CHAT_ONLY, "context_management": None, "personality": None, "prompt": None}


class Order(Struct, kw_only=True):
    """What the body asks for."""

    request: Request
    """With no messages yet: they depend on stored history."""
    items: list[Json]
    instructions: str | None
    tools: Toolset
    previous_response_id: str | None
    conversation_id: str | None
    store: bool
    background: bool
    truncate: bool
    pack_reasoning: bool
    generate: bool = True
    """If not, the response has no output, and is only there to be continued."""
    listed: frozenset[str] = frozenset()
    """The MCP servers whose tools an earlier item lists."""
    echo: Json
    """The fields of the response object that repeat the request."""


def parse_order(body: bytes) -> Order:
    return read_body(Fields.of_body(body))


def read_body(fields: Fields) -> Order:
    previous = (fields.optional("previous_response_id", str) or "").strip() or None
    conversation = _read_conversation(fields)
    if previous and conversation:
        raise invalid("conversation", "it cannot be combined with 'previous_response_id'")
    instructions = fields.optional("instructions", str)
    if not (fields.has("input") or previous or conversation or instructions):
        raise fields.missing("input")
    store, background = fields.flag("store", True), fields.flag("background")
    if background and not store:
        raise invalid("background", "it needs 'store' to be true")
    include = _read_include(fields)
    tools, items = Toolset(), read_items(fields, "input")
    tools_echo = tools.declare(fields)
    if fields.has("tool_choice"):
        tools.add_from(items)  # It may name them. Otherwise they wait for their place after the history's.
    choice, choice_echo = tools.read_choice(fields)
    text, constraint = _read_text(fields)
    reasoning, templating = _read_reasoning(fields)
    chats_limit = read_token_limit(fields)
    sampling = read_sampling(fields, fields.integer("max_output_tokens", 1) or chats_limit)
    alternatives = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS, default=0)
    sampling.logprobs = alternatives if alternatives or LOGPROBS in include else None
    request = Request(
        model=fields.model(),
        stream=fields.flag("stream"),
        tools=tools.functions,
        tool_choice=choice,
        served=tools.served,
        constraint=constraint,
        sampling=sampling,
        decoding=read_decoding(fields, token_ids=False),
        templating=templating,
        media_options=read_media_options(fields),
    )
    truncation = fields.word("truncation", ("auto", "disabled")) or "disabled"
    max_tool_calls = tools.served.max_calls = fields.integer("max_tool_calls", 0)
    echo = {
        "background": background,
        "conversation": conversation and {"id": conversation},
        "frequency_penalty": sampling.frequency_penalty,
        "instructions": instructions,
        "max_output_tokens": sampling.max_tokens,
        "max_tool_calls": max_tool_calls,
        "metadata": read_metadata(fields),
        "parallel_tool_calls": choice.parallel,
        "presence_penalty": sampling.presence_penalty,
        "previous_response_id": previous,
        "reasoning": reasoning,
        "service_tier": "default",
        "store": store,
        "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
        "text": text,
        "tool_choice": choice_echo,
        "tools": tools_echo,
        "top_logprobs": alternatives,
        "top_p": sampling.top_p or 1.0,
        "truncation": truncation,
        **{key: fields.optional(key, str) for key in ("prompt_cache_key", "safety_identifier", "user")},
    }
    parameters.note_web_search(fields)
    fields.close(HINTS, REFUSED)
    if refused := fields.leftovers.relay_only:
        raise unsupported(refused[0], "this server cannot honour it on the Responses API")
    return Order(
        request=fields.leftovers.noted_in(request),
        items=items,
        instructions=instructions,
        tools=tools,
        previous_response_id=previous,
        conversation_id=conversation,
        store=store,
        background=background,
        truncate=truncation == "auto",
        pack_reasoning=ENCRYPTED_REASONING in include,
        echo=echo,
    )


def _read_conversation(fields: Fields) -> str | None:
    if type(fields.values.get("conversation")) is dict:
        return fields.required_child("conversation").required("id", str).strip() or None
    return (fields.optional("conversation", str) or "").strip() or None


def _read_include(fields: Fields) -> set[str]:
    include = fields.optional("include", list) or []
    if any(type(each) is not str for each in include):
        raise invalid("include", "expected an array of strings", "invalid_type")
    return {each.strip().lower() for each in include}


def _read_text(fields: Fields) -> tuple[Json, Constraint | None]:
    echo: Json = {"format": {"type": "text"}}
    wanted = None
    if text := fields.child("text"):
        if verbosity := text.word("verbosity", ("low", "medium", "high")):
            echo["verbosity"] = verbosity
        if format := text.child("format"):
            echo["format"], wanted = _read_format(format)
        text.close()
    return echo, read_constraint(fields, *([("text.format", wanted)] if wanted else []))


def _read_format(format: Fields) -> tuple[Json, Constraint | None]:
    kind = format.word("type", ("text", "json_object", "json_schema"))
    if kind is None and not format.has("schema"):
        raise format.missing("type")
    if kind == "text" or (kind == "json_object" and not (format.has("schema") or format.has("json_schema"))):
        return {"type": kind}, Constraint("json_object") if kind == "json_object" else None
    format = format.child("json_schema") or format  # As in the chat API.
    schema = format.free_form("schema")
    if schema is None:
        raise format.missing("schema")
    constraint = described(Constraint("json_schema", encode(schema).decode()), format)
    echo = {
        "type": "json_schema",
        "name": constraint.name,
        "description": constraint.description,
        "schema": schema,
        "strict": format.flag("strict"),
    }
    format.close()
    return echo, constraint


def _read_reasoning(fields: Fields) -> tuple[Json, Templating]:
    effort, summary = fields.word("reasoning_effort") or None, None
    if reasoning := fields.child("reasoning"):
        effort = reasoning.word("effort") or effort
        summary = reasoning.word("summary", ("auto", "concise", "detailed", "none"))
        reasoning.close(("generate_summary", "context"), {"mode": "standard"})
    templating = Templating(
        reasoning_effort=effort, variables=fields.free_form("chat_template_kwargs") or None
    )
    return {"effort": effort, "summary": None if summary == "none" else summary}, templating
