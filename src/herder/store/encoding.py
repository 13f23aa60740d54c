"""How records are written into a database. Later releases must read all of it."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, unquote

import msgspec

from herder.store.backend import Key
from herder.store.records import Item

LONGEST_NAME = 400

_ITEMS = msgspec.msgpack.Decoder(list[tuple[bytes, bytes]])
_EVENTS = msgspec.msgpack.Decoder(list[bytes])


def name_of(text: str) -> str:
    """Any text as a key: ASCII without NUL, space or colon, and short enough for an index."""
    name = quote(text, safe="", errors="surrogatepass")
    return name if len(name) <= LONGEST_NAME else "#" + hashlib.sha256(name.encode()).hexdigest()


def names_of(key: Key) -> tuple[str, str]:
    return name_of(key.tenant), name_of(key.id)


def response_id(name: str | bytes) -> str:
    """The gateway makes these ids itself, so none is long enough to have been hashed."""
    return unquote(name, errors="surrogatepass")


def pack_items(items: Iterable[Item]) -> bytes:
    return msgspec.msgpack.encode([(item.id.encode(errors="surrogatepass"), item.body) for item in items])


def unpack_items(*packs: bytes | None) -> list[Item]:
    pairs = (pair for pack in packs if pack for pair in _ITEMS.decode(pack))
    return [Item(id.decode(errors="surrogatepass"), body) for id, body in pairs]


def pick_items(packs: Iterable[bytes | None], ids: Sequence[str]) -> dict[str, Item]:
    wanted = set(ids)
    return {item.id: item for item in unpack_items(*packs) if item.id in wanted}


def pack_events(events: Sequence[bytes]) -> bytes:
    return msgspec.msgpack.encode(events)


def unpack_events(pack: bytes | None) -> list[bytes]:
    return _EVENTS.decode(pack) if pack else []


def pack_context(context: Mapping[str, str]) -> str:
    """JSON text, so that operators can query it."""
    return json.dumps(dict(context)) if context else "{}"


def unpack_context(pack: str | bytes) -> dict[str, str]:
    return dict(json.loads(pack))
