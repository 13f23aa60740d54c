"""Lists of items, and the query that picks a page of one."""

from typing import TypedDict

import msgspec

from herder.api.fields import invalid, quoted
from herder.api.responses.shapes import Json
from herder.server.visit import Visit
from herder.store.records import Page

DEFAULT_LIMIT = 20
MAX_LIMIT = 100


class PageQuery(TypedDict):
    after: str | None
    limit: int
    descending: bool


def query_word(visit: Visit, name: str, default: str, other: str) -> str:
    word = visit.http.query.get(name, "").strip().lower() or default
    if word not in (default, other):
        raise invalid(name, f"expected {default!r} or {other!r}, but got {quoted(word)}")
    return word


def page_query(visit: Visit) -> PageQuery:
    return PageQuery(
        after=visit.http.query.get("after", "").strip() or None,
        limit=visit.number("limit", DEFAULT_LIMIT, 1, MAX_LIMIT),
        descending=query_word(visit, "order", "desc", "asc") == "desc",
    )


def listing(page: Page) -> Json:
    items = page.items
    return {
        "object": "list",
        "data": [msgspec.Raw(item.body) for item in items],
        "first_id": items[0].id if items else None,
        "last_id": items[-1].id if items else None,
        "has_more": page.has_more,
    }
