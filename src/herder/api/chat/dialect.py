"""Reads a request to `/v1/chat/completions`."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from herder.api import parameters
from herder.api.chat.messages import read_messages
from herder.api.chat.reply import ChatExchange
from herder.api.chat.tools import read_tools
from herder.api.constraints import read_constraint
from herder.api.fields import Fields, Leftovers, invalid
from herder.api.media_options import read_media_options
from herder.api.openai_relay import OpenAIDialect
from herder.api.openai_reply import Extras
from herder.api.sampling import read_alternatives, read_decoding, read_n, read_sampling, read_token_limit
from herder.core.request import Request, Templating

KNOWN_OPTIONS_BYTES = 1024


class ChatDialect(OpenAIDialect[ChatExchange]):
    name = "chat"
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl-"

    def parse(self, body: bytes) -> ChatExchange:
        fields = Fields.of_body(body)
        messages = read_messages(fields)
        tools, tool_choice, legacy_functions = read_tools(fields)
        options, extras = _options_in(fields.values)
        leftovers = fields.leftovers
        request = replace(
            options,
            messages=messages,
            tools=tools,
            tool_choice=tool_choice,
            sampling=replace(options.sampling),
            relay_only=leftovers.relay_only + options.relay_only,
            unknown_fields=leftovers.unknown + options.unknown_fields,
        )
        return ChatExchange(request, extras, legacy_functions)


def _options_in(values: dict[str, Any]) -> tuple[Request, Extras]:
    try:
        if len(rest := msgspec.json.encode(values)) <= KNOWN_OPTIONS_BYTES:
            return _known_options(rest)
    except RecursionError:
        pass
    return _read_options(values)


@lru_cache(maxsize=256)
def _known_options(rest: bytes) -> tuple[Request, Extras]:
    """An application sends the same ones each time, and looking for fifty absent keys is not free."""
    return _read_options(msgspec.json.decode(rest))


def _read_options(values: dict[str, Any]) -> tuple[Request, Extras]:
    """All of a request but its messages and tools."""
    fields = Fields(values, "", Leftovers())
    stream = fields.flag("stream")
    extras = Extras.read(fields, stream)
    n = read_n(fields)
    sampling = read_sampling(fields, read_token_limit(fields), n)
    sampling.logprobs = _read_logprobs(fields)
    sampling.prompt_logprobs = extras.prompt_logprobs
    request = Request(
        model=fields.model(),
        n=n,
        stream=stream,
        constraint=read_constraint(fields),
        sampling=sampling,
        decoding=read_decoding(fields, extras.needs_ids),
        templating=_read_templating(fields),
        media_options=read_media_options(fields),
    )
    parameters.note_web_search(fields)
    fields.close(parameters.HINTS, parameters.CHAT_RELAY_ONLY)
    return fields.leftovers.noted_in(request), extras


def _read_logprobs(fields: Fields) -> int | None:
    alternatives = read_alternatives(fields, "top_logprobs") or 0
    if fields.flag("logprobs"):
        return alternatives
    if alternatives:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    return None


def _read_templating(fields: Fields) -> Templating:
    continuing = fields.flag("continue_final_message")
    generation_prompt = fields.flag("add_generation_prompt", not continuing)
    if continuing and generation_prompt:
        raise invalid("continue_final_message", "it cannot be combined with 'add_generation_prompt'")
    effort = fields.word("reasoning_effort")
    if reasoning := fields.child("reasoning"):
        effort = reasoning.word("effort") or effort
        reasoning.close(("summary",), {"enabled": None, "enable": None, "exclude": False, "max_tokens": None})
    return Templating(
        add_generation_prompt=generation_prompt,
        continue_final_message=continuing,
        add_special_tokens=fields.optional("add_special_tokens", bool),
        reasoning_effort=effort or None,
        variables=fields.free_form("chat_template_kwargs") or None,
    )
