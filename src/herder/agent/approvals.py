"""Makes an approval good for one run of the very call that was put to the client."""

import hashlib
from typing import Protocol

import msgspec

from herder.core.call import Call
from herder.core.tool_servers import ToolUse

MAX_TICKETS = 100_000


class Ledger(Protocol):
    async def issue(self, call: Call, ticket: str) -> None: ...

    async def redeem(self, call: Call, ticket: str) -> bool:
        """True once for each ticket that was issued to this tenant."""


def ticket_for(use: ToolUse, server: str) -> str:
    """Clients parse and write the arguments again, so their spacing and order do not count."""
    try:
        arguments = msgspec.json.decode(use.arguments)
    except (ValueError, RecursionError):
        arguments = use.arguments
    facts = msgspec.json.encode([use.id, server, use.name, arguments], order="sorted")
    return hashlib.sha256(facts).hexdigest()


class MemoryLedger:
    """Forgets the oldest tickets first."""

    def __init__(self) -> None:
        self._tickets: dict[tuple[str, str], bool] = {}

    async def issue(self, call: Call, ticket: str) -> None:
        if len(self._tickets) >= MAX_TICKETS:
            del self._tickets[next(iter(self._tickets))]
        self._tickets[call.tenant, ticket] = True

    async def redeem(self, call: Call, ticket: str) -> bool:
        return self._tickets.pop((call.tenant, ticket), False)
