"""The requests of one class that wait for a place, kept so that tenants take turns."""

import asyncio
import time
from collections.abc import Collection, Mapping


class Waiter:
    __slots__ = ("account", "admitted", "since")

    def __init__(self, account: str) -> None:
        self.account = account
        self.since = time.monotonic()
        self.admitted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """False if it lost its place in the queue to another tenant."""


class Waiting:
    def __init__(self) -> None:
        self._lines: dict[str, dict[Waiter, None]] = {}
        """Each account's waiters, oldest first. The account whose last turn is longest ago comes first."""

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    @property
    def accounts(self) -> Collection[str]:
        return self._lines.keys()

    @property
    def since(self) -> float:
        return min(next(iter(line)).since for line in self._lines.values())

    def add(self, waiter: Waiter) -> None:
        self._lines.setdefault(waiter.account, {})[waiter] = None

    def remove(self, waiter: Waiter) -> None:
        if (line := self._lines.get(waiter.account)) and waiter in line:
            del line[waiter]
            if not line:
                del self._lines[waiter.account]

    def next(self, serving: Mapping[str, int]) -> Waiter | None:
        """Removes the oldest waiter of the account that has the fewest requests being served."""
        while self._lines:
            account = min(self._lines, key=lambda name: serving.get(name, 0))
            line = self._lines[account] = self._lines.pop(account)
            self.remove(waiter := next(iter(line)))
            if not waiter.admitted.done():
                return waiter
        return None

    def displace_for(self, account: str) -> bool:
        """Turns away the newest waiter of the longest line, if that is longer than this account's will be."""
        longest = max(self._lines.values(), key=len, default={})
        if len(longest) <= len(self._lines.get(account, ())) + 1:
            return False
        self.remove(waiter := next(reversed(longest)))
        if waiter.admitted.done():
            return self.displace_for(account)
        waiter.admitted.set_result(False)
        return True
