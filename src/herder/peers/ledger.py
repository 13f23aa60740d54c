"""The state of named limits, as their one owner keeps it. `ledger.lua` does the same in Redis."""

from collections.abc import Sequence

from msgspec import Struct

SLOT_RETRY_SECS = 1.0
TICKET_SECS = 1.0
"""A waiter that has not asked again within this long has lost its place in line."""
MIN_SWEEP_SIZE = 1024


class Tokens(Struct, frozen=True, array_like=True, tag="tokens"):
    """An `amount` from the bucket of this name, which starts full and refills at `rate` a second.

    More than the `burst` is granted from a full bucket, and leaves a debt. 0 is refused only during a debt.
    """

    name: str
    rate: float
    burst: float
    amount: float = 1.0


class Slot(Struct, frozen=True, array_like=True, tag="slot"):
    """One of the `limit` places of this name. It is held until it is released, or its process dies."""

    name: str
    limit: int
    shared: bool = True
    """If not, each process has that many, and asks nobody."""


Need = Tokens | Slot


class Refusal(Struct, frozen=True, array_like=True):
    name: str
    """Of the need that is furthest from being met."""
    retry_after: float
    """In seconds. For a slot it is a guess."""


class Ledger:
    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}
        """When each bucket will be full again, which is all there is to know of it."""
        self._sweep_size = MIN_SWEEP_SIZE
        self._held: dict[str, dict[str, int]] = {}
        self._lines: dict[str, dict[str, float]] = {}
        """The tickets that wait for each limit, in order, and when each lapses."""

    def take(self, holder: str, needs: Sequence[Need], now: float, ticket: str = "") -> Refusal | None:
        """All or nothing. A `ticket` that is refused keeps a place in line, ahead of later comers."""
        refusal = None
        for need in needs:
            wait = self._wait_for(need, self._ahead_of(ticket, need.name, now), now)
            if wait > (refusal.retry_after if refusal else 0):
                refusal = Refusal(need.name, wait)
        if ticket:
            self.leave_lines(
                ticket, [need.name for need in needs if not refusal or need.name != refusal.name]
            )
            if refusal:
                self._lines.setdefault(refusal.name, {})[ticket] = now + TICKET_SECS
        if refusal is None:
            self.grant(holder, needs, now)
        return refusal

    def grant(self, holder: str, needs: Sequence[Need], now: float) -> None:
        for need in needs:
            if isinstance(need, Tokens):
                self.debit(need, now)
            else:
                self.hold(holder, need.name, self.held(holder, need.name) + 1)

    def debit(self, tokens: Tokens, now: float) -> None:
        full_at = max(self._full_at.get(tokens.name, now), now)
        self._full_at[tokens.name] = full_at + tokens.amount / tokens.rate
        if len(self._full_at) > self._sweep_size:
            self._full_at = {name: when for name, when in self._full_at.items() if when > now}
            self._sweep_size = max(MIN_SWEEP_SIZE, 2 * len(self._full_at))

    def held(self, holder: str, name: str) -> int:
        return self._held.get(name, {}).get(holder, 0)

    def holdings(self, holder: str) -> dict[str, int]:
        return {name: counts[holder] for name, counts in self._held.items() if holder in counts}

    def hold(self, holder: str, name: str, count: int) -> None:
        counts = self._held.setdefault(name, {})
        counts[holder] = count
        if count <= 0:
            del counts[holder]
            if not counts:
                del self._held[name]

    def is_awaited(self, name: str) -> bool:
        return name in self._lines

    def leave_lines(self, ticket: str, names: Sequence[str]) -> None:
        for name in names:
            if (line := self._lines.get(name)) and line.pop(ticket, None) and not line:
                del self._lines[name]

    def _ahead_of(self, ticket: str, name: str, now: float) -> int:
        if name not in self._lines:
            return 0
        for lapsed in [each for each, until in self._lines[name].items() if until < now]:
            self.leave_lines(lapsed, [name])
        line = list(self._lines.get(name, ()))
        return line.index(ticket) if ticket in line else len(line)

    def _wait_for(self, need: Need, ahead: int, now: float) -> float:
        if isinstance(need, Slot):
            taken = sum(self._held.get(need.name, {}).values())
            return 0 if taken + ahead < need.limit else SLOT_RETRY_SECS
        spare = need.burst - min(need.amount, need.burst) * (1 + ahead)
        return max(self._full_at.get(need.name, now) - now, 0) - spare / need.rate
