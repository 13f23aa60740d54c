"""Keeps open approvals in the history store, so that any gateway can take each one, once."""

from herder.agent.approvals import Ledger, MemoryLedger
from herder.core.call import Call
from herder.core.errors import NotFound
from herder.store.base import Store

_PREFIX = "approval_"
_BODY = b"{}"


class StoredLedger:
    """A ticket is an empty response record: clients cannot make one, and only one deletion succeeds."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def issue(self, call: Call, ticket: str) -> None:
        await self._store.create_response(call, _PREFIX + ticket, _BODY, ())
        await self._store.finish_response(call, _PREFIX + ticket, _BODY, ())

    async def redeem(self, call: Call, ticket: str) -> bool:
        try:
            await self._store.delete_response(call, _PREFIX + ticket)
        except NotFound:
            return False
        return True


def ledger_in(store: Store) -> Ledger:
    return StoredLedger(store) if store.enabled else MemoryLedger()
