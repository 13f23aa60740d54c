"""Reads a request to `/v1/messages`."""

from msgspec.structs import replace

from herder.api import parameters
from herder.api.base import Dialect, StreamWatch
from herder.api.constraints import read_constraint, read_schema
from herder.api.fields import Fields
from herder.api.media_options import read_media_options
from herder.api.messages.conversation import is_prefill, read_conversation
from herder.api.messages.errors import error_body
from herder.api.messages.relay import MessagesWatch, reply_usage
from herder.api.messages.reply import MessagesExchange
from herder.api.messages.served_tools import read_servers
from herder.api.messages.tools import read_tools
from herder.api.sampling import read_decoding, read_sampling, read_stop, read_token_limit
from herder.core.errors import HerderError
from herder.core.events import Usage
from herder.core.request import Constraint, Decoding, Request, Templating

HINTS = frozenset({"cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"})
RELAY_ONLY = {
    **parameters.CHAT_ONLY,
    **dict.fromkeys(("compaction", "container", "fallbacks", "resumption", "thread")),
}
EFFORTS = ("low", "medium", "high", "xhigh", "max")
LOW_BUDGET = 4096
MEDIUM_BUDGET = 16384


class MessagesDialect(Dialect[MessagesExchange]):
    name = "messages"
    path = "/v1/messages"
    id_prefix = "msg_"

    def parse(self, body: bytes) -> MessagesExchange:
        fields = Fields.of_body(body)
        if not fields.has("max_tokens"):
            raise fields.missing("max_tokens")
        return read_exchange(fields)

    def error_body(self, error: HerderError) -> bytes:
        return error_body(error)

    def watch(self, request: Request) -> StreamWatch:
        return MessagesWatch()

    def read_usage(self, body: bytes, n: int = 1) -> Usage:
        return reply_usage(body)


def read_exchange(fields: Fields) -> MessagesExchange:
    """Takes a body without `max_tokens` too, as `count_tokens` gets."""
    messages = read_conversation(fields)
    served = read_servers(fields)
    tools, tool_choice = read_tools(fields, served)
    constraint, effort = _read_output(fields)
    effort, hide_thoughts = _read_thinking(fields, effort)
    continuing = is_prefill(messages[-1])
    request = Request(
        model=fields.model(),
        messages=messages,
        stream=fields.flag("stream"),
        tools=tools,
        tool_choice=tool_choice,
        served=served or None,
        constraint=constraint,
        sampling=read_sampling(fields, read_token_limit(fields, least=0)),
        decoding=_read_decoding(fields),
        media_options=read_media_options(fields),
        templating=Templating(
            add_generation_prompt=not continuing,
            continue_final_message=continuing,
            reasoning_effort=effort,
            variables=fields.free_form("chat_template_kwargs") or None,
        ),
    )
    _read_context_edits(fields)
    parameters.note_web_search(fields)
    fields.close(HINTS, RELAY_ONLY)
    return MessagesExchange(fields.leftovers.noted_in(request), hide_thoughts)


def _read_decoding(fields: Fields) -> Decoding:
    decoding = read_decoding(fields, token_ids=False)
    return replace(decoding, stop=read_stop(fields, "stop_sequences") + decoding.stop)


def _read_output(fields: Fields) -> tuple[Constraint | None, str | None]:
    wanted, effort = fields.child("output_format"), fields.word("reasoning_effort") or None
    if config := fields.child("output_config"):
        wanted, effort = config.child("format") or wanted, config.word("effort", EFFORTS) or effort
        config.close()
    if wanted is None:
        return read_constraint(fields), effort
    wanted.word("type", ("json_schema",))
    constraint = read_schema(wanted, "schema")
    wanted.close()
    return read_constraint(fields, (wanted.param("").removesuffix("."), constraint)), effort


def _read_thinking(fields: Fields, effort: str | None) -> tuple[str | None, bool]:
    """The reasoning effort, and whether the caller wants the thoughts left out."""
    thinking = fields.child("thinking")
    if thinking is None:
        return effort, False
    kind = thinking.word("type")
    if kind is None:
        raise thinking.missing("type")
    budget = thinking.integer("budget_tokens", 0)
    hidden = thinking.word("display") == "omitted"
    thinking.close()
    if kind == "disabled":
        return "none", hidden
    if kind not in ("enabled", "adaptive"):
        thinking.relay_only(f"type={kind:.64}")
    if effort is None and budget is not None and budget < MEDIUM_BUDGET:
        effort = "low" if budget < LOW_BUDGET else "medium"
    return effort or "high", hidden


def _read_context_edits(fields: Fields) -> None:
    """Clearing only saves room. The template decides which thoughts stay, and every result does."""
    if management := fields.child("context_management"):
        for edit in management.children("edits"):
            if not (kind := edit.word("type") or "").startswith(("clear_thinking", "clear_tool_uses")):
                edit.relay_only(f"type={kind:.64}")
