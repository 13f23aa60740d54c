"""A least-recently-used set of prompt prefixes, at eight bytes a block."""

from collections import OrderedDict

from msgspec import Struct

from herder.routing.keys import Keys


class Run(Struct, eq=False, gc=False):
    """The blocks that one prompt was the last to use: its keys from block `start` on."""

    keys: Keys
    salt: int
    known: int
    """How many of the prompt's blocks the trail held before it came."""
    start: int = 0

    def shared_end(self, keys: Keys, guess: int) -> int:
        """The block at which `keys`, which have this run's first block, leave the run."""
        own, start = self.keys, self.start
        low, high = start + 1, start + len(own)
        if high > len(keys):
            high = len(keys)
        if low <= guess < high and own[guess - 1 - start] == keys[guess - 1]:
            if own[guess - start] != keys[guess]:
                return guess
            low = guess + 1
        if own[high - 1 - start] == keys[high - 1]:
            return high
        while low < high:
            middle = (low + high) >> 1
            if own[middle - start] == keys[middle]:
                low = middle + 1
            else:
                high = middle
        return low


class Trail:
    """A prefix tree in which each block belongs to the last prompt that used it.

    A new prompt takes over the shared start of older ones, so a conversation's history is one run however
    many turns it had, and dropping the oldest run's tail evicts as an engine's cache does. Keys stand for
    whole prefixes, so a run is found by its first key and compared by bisection: no step visits each block.
    """

    __slots__ = ("_by_age", "_by_head", "size")

    def __init__(self) -> None:
        self._by_head: dict[int, Run] = {}
        self._by_age: OrderedDict[Run, None] = OrderedDict()
        self.size = 0
        """Distinct blocks."""

    def depth(self, keys: Keys, salt: int, guess: int = 0) -> int:
        """How many leading blocks are held. A right `guess` saves a bisection."""
        depth = 0
        while depth < len(keys) and (run := self._by_head.get(keys[depth] ^ salt)):
            depth = run.shared_end(keys, guess)
        return depth

    def add(self, keys: Keys, salt: int, guess: int = 0) -> Run:
        by_head, depth = self._by_head, 0
        while depth < len(keys) and (older := by_head.pop(keys[depth] ^ salt, None)):
            depth = older.shared_end(keys, guess)
            older.keys = older.keys[depth - older.start :]
            older.start = depth
            if older.keys:
                self._file(older)
            else:
                del self._by_age[older]
        run = Run(keys, salt, depth)
        if keys:
            by_head[keys[0] ^ salt] = run
            self._by_age[run] = None
            self.size += len(keys) - depth
        return run

    def cut(self, run: Run, end: int = 0) -> None:
        """Forgets what the run still has from block `end` on."""
        kept = max(end - run.start, 0)
        if kept >= len(run.keys):
            return
        if not kept:
            del self._by_head[run.keys[0] ^ run.salt], self._by_age[run]
        self.size -= len(run.keys) - kept
        run.keys = run.keys[:kept]

    def trim(self, blocks: int, runs: int) -> None:
        while self.size > blocks:
            oldest = next(iter(self._by_age))
            self.cut(oldest, oldest.start + len(oldest.keys) - (self.size - blocks))
        while len(self._by_age) > runs:
            self.cut(next(iter(self._by_age)))

    def clear(self) -> None:
        self.trim(0, 0)

    def _file(self, run: Run) -> None:
        head = run.keys[0] ^ run.salt
        # A run that was stranded when the blocks before it were cut may start at the same block.
        if stranded := self._by_head.get(head):
            self.cut(stranded)
        self._by_head[head] = run
