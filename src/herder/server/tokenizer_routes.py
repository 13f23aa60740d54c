"""The routes under `/v1/tokenizers`, in SMG's shapes."""

import uuid

from herder.api.fields import Fields, invalid
from herder.core.errors import HerderError, NotFound
from herder.pipeline.added_tokenizers import ListedTokenizer, TokenizerSpec
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

MAX_ADDED = 64
MAX_FIELD_LENGTH = 4096
PROGRESS = {
    "pending": "is waiting to be loaded",
    "processing": "is being loaded",
    "completed": "is ready",
    "failed": "could not be loaded",
}


def tokenizer_routes(services: Services) -> list[Route]:
    """Called once, before the services start."""
    tokenizers = _Tokenizers(services)
    return [
        Route(method, "/v1/tokenizers" + path, handler, Access.ADMIN)
        for method, path, handler in (
            ("POST", "", tokenizers.add),
            ("GET", "", tokenizers.list_loaded),
            ("GET", "/{tokenizer_id:.+}/status", tokenizers.status),
            ("GET", "/{tokenizer_id:.+}", tokenizers.show),
            ("DELETE", "/{tokenizer_id:.+}", tokenizers.remove),
        )
    ]


class _Tokenizers:
    def __init__(self, services: Services) -> None:
        self._formats = services.formats
        self._added = added = services.formats.added
        self._table = services.peers.table(
            "tokenizers", TokenizerSpec, lambda name, spec, _: added.set(name, spec)
        )

    async def add(self, visit: Visit) -> None:
        spec = _read_spec(Fields.of_body(await visit.body()))
        if (known := self._find(spec.name)) and known.status != "failed":
            message = f"The tokenizer {spec.name!r} already exists"
            return visit.json({"id": known.spec.id, "status": "failed", "message": message}, 409)
        if len(self._added.by_name.keys() - {spec.name}) >= MAX_ADDED:
            message = f"At most {MAX_ADDED} tokenizers can be added, failed ones included; remove one first"
            raise HerderError(message, status=409, code="too_many_tokenizers")
        await self._set(spec.name, spec)
        message = f"The tokenizer {spec.name!r} will be loaded from {spec.source}"
        return visit.json({"id": spec.id, "status": "pending", "message": message}, 202)

    async def list_loaded(self, visit: Visit) -> None:
        visit.json({"tokenizers": [_card(each) for each in self._formats.listed() if each.format]})

    async def show(self, visit: Visit) -> None:
        if not (known := self._find(_key(visit))) or not known.format:
            raise _unknown(visit)
        visit.json(_card(known))

    async def status(self, visit: Visit) -> None:
        if not (known := self._find(_key(visit))):
            raise _unknown(visit)
        message = f"The tokenizer {known.spec.name!r} {PROGRESS[known.status]}. {known.problem}".strip()
        size = {"vocab_size": known.format.tokenizer.vocab_size} if known.format else {}
        visit.json({"id": known.spec.id, "status": known.status, "message": message, **size})

    async def remove(self, visit: Visit) -> None:
        if not (known := self._find(_key(visit))):
            return visit.json({"success": False, "message": _unknown(visit).message}, 404)
        name = known.spec.name
        if name not in self._added.by_name:
            message = f"The tokenizer {name!r} comes from a flag or a worker, and goes only with that"
            return visit.json({"success": False, "message": message}, 409)
        await self._set(name, None)
        return visit.json({"success": True, "message": f"The tokenizer {name!r} was removed"})

    def _find(self, key: str) -> ListedTokenizer | None:
        return next((each for each in self._formats.listed() if key in (each.spec.id, each.spec.name)), None)

    async def _set(self, name: str, spec: TokenizerSpec | None) -> None:
        self._added.set(name, spec)
        self._table.put(name, spec)
        await self._table.settled()


def _read_spec(fields: Fields) -> TokenizerSpec:
    def text(key: str) -> str:
        value = fields.required(key, str).strip()
        if not 0 < len(value) <= MAX_FIELD_LENGTH or not value.isprintable():
            raise invalid(key, f"expected 1 to {MAX_FIELD_LENGTH} printable characters")
        return value

    template = text("chat_template_path") if fields.has("chat_template_path") else None
    return TokenizerSpec(
        id=str(uuid.uuid4()), name=text("name"), source=text("source"), chat_template_path=template
    )


def _card(known: ListedTokenizer) -> dict[str, object]:
    size = known.format.tokenizer.vocab_size if known.format else None
    return {"id": known.spec.id, "name": known.spec.name, "source": known.spec.source, "vocab_size": size}


def _key(visit: Visit) -> str:
    return visit.http.match_info["tokenizer_id"]


def _unknown(visit: Visit) -> NotFound:
    return NotFound(f"The tokenizer {_key(visit)[:200]!r} was not found", code="tokenizer_not_found")
