"""What a database must do for `Store`. Each method is atomic, and durable once it returns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from herder.core.errors import InvalidRequest, NotFound, SetupError
from herder.store.records import Conversation, Item, Page, State, StoredResponse, Turn, missing


class Key(NamedTuple):
    tenant: str
    id: str


class Draft(Struct, frozen=True):
    """A response as it starts."""

    parent_id: str | None
    body: bytes
    input: Sequence[Item]
    context: Mapping[str, str]


class Backend(Protocol):
    """A method that takes a conversation's key raises `no_conversation` if there is none."""

    def outage(self, error: Exception) -> str | None:
        """If the error is the database's, not a bug: its cause for the log, free of URLs and passwords."""

    async def open(self) -> None:
        """Connects and migrates. Called before anything else, and again for as long as it fails."""

    async def close(self) -> None: ...

    async def create_response(self, key: Key, draft: Draft, lease_secs: float) -> None:
        """Raises `no_parent` if the draft's parent is gone."""

    async def renew(self, keys: Sequence[Key], lease_secs: float) -> None:
        """Those of these responses that are unfinished read as running for this long from now."""

    async def finish_response(
        self, key: Key, body: bytes, output: Sequence[Item], events: Sequence[bytes]
    ) -> bool: ...

    async def get_response(self, key: Key) -> StoredResponse | None: ...

    async def get_state(self, key: Key) -> State | None: ...

    async def get_events(self, key: Key) -> Sequence[bytes] | None: ...

    async def delete_response(self, key: Key) -> bool: ...

    async def chain(self, key: Key) -> Sequence[Turn]:
        """The response and its ancestors, oldest first, as far back as they exist."""

    async def find_items(self, tenant: str, ids: Sequence[str]) -> dict[str, Item]: ...

    async def create_conversation(
        self, key: Key, body: bytes, items: Sequence[Item], context: Mapping[str, str]
    ) -> None: ...

    async def get_conversation(self, key: Key) -> Conversation: ...

    async def update_conversation(self, key: Key, body: bytes) -> None: ...

    async def delete_conversation(self, key: Key) -> None: ...

    async def append_items(self, key: Key, items: Sequence[Item], context: Mapping[str, str]) -> None:
        """Raises `repeated_item` if the conversation already has one of the ids."""

    async def list_items(self, key: Key, after: str | None, limit: int | None, descending: bool) -> Page: ...

    async def get_item(self, key: Key, item_id: str) -> Item | None: ...

    async def delete_item(self, key: Key, item_id: str) -> bool: ...

    async def sweep(self, age_secs: float, batch: int) -> bool:
        """Removes about `batch` records that are older than this, and returns whether there may be more.

        A response stays while it runs or another continues it. A conversation goes whole, by its last write.
        """


def no_conversation(id: str) -> NotFound:
    return missing("Conversation", id)


def no_parent(id: str) -> NotFound:
    return missing("Previous response", id, param="previous_response_id", code="previous_response_not_found")


def repeated_item(id: str) -> InvalidRequest:
    message = f"The conversation already has an item with id {id[:200]!r}"
    return InvalidRequest(message, code="item_already_in_conversation", param="items")


def newer_schema(found: int, known: int) -> SetupError:
    return SetupError(
        f"the stored history has schema version {found}, and this Herder knows only up to {known}; "
        "upgrade Herder, or give it another database"
    )
