"""Compaction: the model summarizes a history, and the summary travels inside an item."""

import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from herder.api.fields import Fields, invalid
from herder.api.responses.shapes import Json, new_id, pack_text, unpack_text
from herder.core.errors import HerderError
from herder.core.request import Message, Request, Text, ToolChoice

KIND = "compaction"
ID_PREFIX = "cmp"
KEPT_USER_BYTES = 16_384
ASK_FOR_SUMMARY = (
    "The conversation so far is about to be replaced by a summary, and you will have to continue from that "
    "alone. Write it now: the goal, the requirements, what was done and found, exact names and values that "
    "still matter, and what is left to do. Call no tool, and reply with the summary only."
)
NO_TOOLS_NOW = "No tool can be called now. Reply with the summary only."
SUMMARY_LEAD = "The earlier part of this conversation was replaced by this summary:\n\n"


def summary_request(request: Request) -> Request:
    """The tools stay declared, so that the prompt begins as the cached one does.

    They stay callable too: a model may write a call that is forbidden, and that would come back as text.
    """
    messages = [*request.messages, Message("user", [Text(ASK_FOR_SUMMARY)])]
    if len(messages) > 1 and messages[-2].role == "user":
        messages[-2:] = [Message("user", [*messages[-2].parts, Text("\n\n" + ASK_FOR_SUMMARY)])]
    return replace(
        request, messages=messages, stream=False, served=None, constraint=None, tool_choice=ToolChoice()
    )


def refusals(response: Json) -> list[Json]:
    """An output for each call that the model made in place of a summary."""
    return [
        {"type": "function_call_output", "call_id": item["call_id"], "output": NO_TOOLS_NOW}
        for item in response["output"]
        if "call_id" in item
    ]


def compacted(history: Sequence[Json], response: Json) -> Json:
    """`response` is the model's answer to `summary_request`."""
    messages = [item for item in response["output"] if item["type"] == "message"]
    summary = "".join(part.get("text", "") for item in messages for part in item["content"]).strip()
    if response["status"] != "completed":
        raise _failure("did not finish its summary")
    if refusals(response):
        raise _failure("called a tool in place of writing a summary")
    if not summary:
        raise _failure("wrote no summary")
    item = {"type": KIND, "id": new_id(ID_PREFIX), "encrypted_content": pack_text(summary)}
    return {
        "id": response["id"],
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [*_kept(history), item],
        "usage": response["usage"],
    }


def _failure(cause: str) -> HerderError:
    return HerderError(f"The model {cause}, so nothing was compacted", status=502, code="compaction_failed")


def _kept(history: Sequence[Json]) -> list[Json]:
    """Every system and developer message, and the latest of the user's that fit."""
    kept, room = [], KEPT_USER_BYTES
    for item in reversed(history):
        role = item["role"] if item["type"] == "message" else None
        if role == "user" and room >= 0:
            room -= len(msgspec.json.encode(item["content"]))
        if role in ("system", "developer") or (role == "user" and room >= 0):
            kept.append(item)
    return kept[::-1]


def read_compaction(fields: Fields) -> Json:
    packed = fields.required("encrypted_content", str)
    if unpack_text(packed) is None:
        raise invalid(fields.param("encrypted_content"), "it is damaged, or was made by another service")
    return {"encrypted_content": packed}


def summary_in(item: Json) -> str:
    return SUMMARY_LEAD + (unpack_text(item["encrypted_content"]) or "")
