"""The state of named limits, as their one owner keeps it. `ledger.lua` does the same in Redis."""

from collections.abc import Sequence

from msgspec import Struct, field

SLOT_RETRY_SECS = 1.0
PLACE_SECS = 1.0
"""A waiter that has not asked again within this long has lost its place in line."""
MIN_SWEEP_SIZE = 1024


class Tokens(Struct, frozen=True, array_like=True, tag="tokens"):
    """An `amount` from the bucket of this name, which starts full and refills at `rate` a second.

    More than the `burst` is granted from a full bucket, and leaves a debt.
    """

    name: str
    rate: float
    burst: float
    amount: float = 1.0


class Slot(Struct, frozen=True, array_like=True, tag="slot"):
    """An `amount` of the `limit` places of this name, held until it is released or its process dies."""

    name: str
    limit: int
    shared: bool = True
    """If not, each process has that many, and asks nobody."""
    amount: int = 1


Need = Tokens | Slot


class Refusal(Struct, frozen=True, array_like=True):
    name: str
    """Of the need that is furthest from being met."""
    retry_after: float
    """In seconds. For a slot it is a guess."""


class Ask(Struct, array_like=True):
    needs: Sequence[Need]
    in_line: bool
    """If it is refused, its holder keeps a place ahead of later comers."""


class Batch(Struct, array_like=True):
    """All that one holder has to say. It states what is held, so a lost batch leaves no error behind."""

    holder: str
    held: dict[str, int] = field(default_factory=dict)
    waiting: bool = False
    debits: Sequence[Tokens] = ()
    asks: Sequence[Ask] = ()


class Outcome(Struct, array_like=True):
    refusals: list[Refusal | None]
    """One for each ask."""
    awaited: bool
    """Whether another holder is in line, and so wants to hear of a release."""


class Account:
    __slots__ = ("asked", "awaits", "held", "since")

    def __init__(self) -> None:
        self.held: dict[str, int] = {}
        self.awaits = ""
        self.since = self.asked = 0.0

    def is_in_line(self, now: float) -> bool:
        return bool(self.awaits) and now - self.asked <= PLACE_SECS


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self._full_at: dict[str, float] = {}
        """When each bucket will be full again, which is all there is to know of it."""
        self._sweep_size = MIN_SWEEP_SIZE

    def settle(self, batch: Batch, now: float) -> Outcome:
        account = self.accounts.setdefault(batch.holder, Account())
        account.held = dict(batch.held)
        if not batch.waiting:
            account.awaits = ""
        for tokens in batch.debits:
            self.debit(tokens, now)
        refusals = [self.take(account, ask.needs, ask.in_line, now) for ask in batch.asks]
        others = (other for other in self.accounts.values() if other is not account)
        return Outcome(refusals, any(other.is_in_line(now) for other in others))

    def take(self, account: Account, needs: Sequence[Need], in_line: bool, now: float) -> Refusal | None:
        """All or nothing."""
        refusal = None
        for need in needs:
            wait = self._wait_for(need, account, in_line, now)
            if wait > (refusal.retry_after if refusal else 0):
                refusal = Refusal(need.name, wait)
        if in_line:
            awaits = refusal.name if refusal else ""
            if awaits != account.awaits or not account.is_in_line(now):
                account.since = now
            account.awaits, account.asked = awaits, now
        if refusal is None:
            for need in needs:
                if isinstance(need, Tokens):
                    self.debit(need, now)
                else:
                    account.held[need.name] = account.held.get(need.name, 0) + need.amount
        return refusal

    def debit(self, tokens: Tokens, now: float) -> None:
        full_at = max(self._full_at.get(tokens.name, now), now)
        self._full_at[tokens.name] = full_at + tokens.amount / tokens.rate
        if len(self._full_at) > self._sweep_size:
            self._full_at = {name: when for name, when in self._full_at.items() if when > now}
            self._sweep_size = max(MIN_SWEEP_SIZE, 2 * len(self._full_at))

    def _wait_for(self, need: Need, account: Account, in_line: bool, now: float) -> float:
        name, taken, ahead = need.name, 0, 0
        since = account.since if in_line and account.awaits == name and account.is_in_line(now) else now
        for other in self.accounts.values():
            taken += other.held.get(name, 0)
            if other.awaits == name and other is not account and other.is_in_line(now):
                ahead += other.since < since
        if isinstance(need, Slot):
            return 0 if taken + ahead + need.amount <= need.limit else SLOT_RETRY_SECS
        spare = need.burst - min(need.amount, need.burst) * (1 + ahead)
        return max(self._full_at.get(name, now) - now, 0) - spare / need.rate
