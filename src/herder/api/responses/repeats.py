"""Items whose id the history has already."""

from collections.abc import Sequence

from herder.api.responses.items import renamed
from herder.api.responses.shapes import Json
from herder.api.responses.transcript import as_messages

_COMPARED_WHOLE = ("mcp_approval_response", "additional_tools", "tool_search_output")
"""Their messages do not show all that they hold."""


def distinct(items: Sequence[Json], earlier: Sequence[Json]) -> list[Json]:
    """Leaves out an item that is sent again, and gives a new id to another whose own is taken."""
    held, kept = {item["id"]: item for item in earlier}, []
    for item in items:
        if (namesake := held.get(item["id"])) is None:
            held[item["id"]] = item
            kept.append(item)
        # A user may say the same again, through a client that always sends one id.
        elif (item is items[-1] and item.get("role") == "user") or not _is_same(item, namesake):
            kept.append(renamed(item))
    return kept


def _is_same(item: Json, other: Json) -> bool:
    """Output that comes back has lost fields on the way, so what the model would read decides."""
    if item["type"] != other["type"] or item["type"] in _COMPARED_WHOLE:
        return item == other
    return as_messages(None, [item]) == as_messages(None, [other])
