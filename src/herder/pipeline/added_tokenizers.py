"""The tokenizers that an operator has added at run time, as this process holds them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct

from herder.core.errors import SetupError
from herder.formats.base import ModelFormat

log = logging.getLogger(__name__)


class TokenizerSpec(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    source: str
    chat_template_path: str | None = None


class ListedTokenizer(Struct):
    spec: TokenizerSpec
    format: ModelFormat | None = None
    status: Literal["pending", "processing", "completed", "failed"] = "completed"
    problem: str = ""


class AddedTokenizers:
    """They load one at a time, in the background."""

    def __init__(
        self, load: Callable[[TokenizerSpec], Awaitable[ModelFormat]], changed: Callable[[], None]
    ) -> None:
        self.by_name: dict[str, ListedTokenizer] = {}
        self._load = load
        self._changed = changed
        self._loader: asyncio.Task[None] | None = None

    def format_named(self, name: str | None) -> ModelFormat | None:
        entry = self.by_name.get(name or "")
        return entry.format if entry else None

    def set(self, name: str, spec: TokenizerSpec | None) -> None:
        """None removes it."""
        if (before := self.by_name.pop(name, None)) and before.format:
            self._changed()
        if spec:
            self.by_name[name] = ListedTokenizer(spec, status="pending")
            if self._loader is None or self._loader.done():
                self._loader = asyncio.create_task(self._load_pending())

    async def close(self) -> None:
        if self._loader:
            self._loader.cancel()
            await asyncio.wait([self._loader])

    async def _load_pending(self) -> None:
        while entry := next((each for each in self.by_name.values() if each.status == "pending"), None):
            entry.status = "processing"
            try:
                entry.format = await self._load(entry.spec)
            except Exception as error:
                unexpected = not isinstance(error, SetupError)
                log.error(
                    "The tokenizer %r cannot be loaded. %s", entry.spec.name, error, exc_info=unexpected
                )
                entry.status, entry.problem = "failed", str(error)
            else:
                entry.status = "completed"
                self._changed()
