"""The blocks that one data-parallel rank says it holds."""

from collections.abc import Iterable, Sequence
from itertools import islice, repeat, takewhile

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheBatch
from herder.routing.fingerprint import Fingerprint
from herder.routing.keys import ROOT, block_keys, places_of_block

MAX_PLACES = 8
"""How many prompts, and places in each, are tried for blocks whose parent is unknown."""
HOLE_SAMPLES = 24


class ReportedBlocks:
    def __init__(self) -> None:
        self.block_size = 0
        self._sequence: int | None = None
        self._key_of: dict[int, int] = {}
        self._repeats: dict[int, int] = {}
        """Further copies of a block id: an engine may store one twice, and then removes it twice."""
        self._holders: dict[int, int] = {}
        """The ids that have each key. 0 marks a block that was never reported, but whose child was."""

    def __len__(self) -> int:
        return max(len(self._holders), len(self._key_of))

    def depth(self, prompt: Fingerprint, guess: int) -> int:
        """The leading tokens held, by bisection: engines evict a prompt from its end.

        One that does not leaves holes, which make this too high; `unbroken_depth` looks for them.
        """
        held = self._holders
        if not held:
            return 0
        size = self.block_size
        keys = prompt.keys if size == prompt.grain and prompt.first_item is None else prompt.keys_at(size)
        low, high = 1, len(keys)
        guess //= size
        if 0 < guess <= high and keys[guess - 1] in held:
            if guess == high or keys[guess] not in held:
                return guess * size
            low = guess + 1
        elif not keys or keys[0] not in held:
            return 0
        while low < high:
            middle = (low + high) >> 1
            if keys[middle] in held:
                low = middle + 1
            else:
                high = middle
        return low * size

    def unbroken_depth(self, prompt: Fingerprint, guess: int) -> int:
        """As `depth`, but it ends at the first hole if a sample of the blocks meets any."""
        if not (depth := self.depth(prompt, guess)):
            return 0
        keys, blocks = prompt.keys_at(self.block_size), depth // self.block_size
        holds = self._holders.__contains__
        if all(map(holds, keys[: blocks : 1 + blocks // HOLE_SAMPLES])):
            return depth
        return len(list(takewhile(holds, keys))) * self.block_size

    def apply(self, batch: CacheBatch, prompts: Iterable[Fingerprint]) -> bool:
        """`prompts` were just sent to this worker. Returns False if it restarted or events were lost."""
        last, self._sequence = self._sequence, batch.sequence
        if batch.sequence == last and not batch.snapshot and (last or not batch.events):
            return True  # Delivered twice. A second batch 0 with events may as well be a restart.
        unbroken = last is None or batch.snapshot or batch.sequence == last + 1
        if not unbroken:
            self._clear()
        for event in batch.events:
            if isinstance(event, BlocksStored):
                self._store(event, prompts)
            elif isinstance(event, BlocksRemoved):
                self._remove(event.blocks)
            else:
                self._clear()
        return unbroken

    def missed(self, prompt: Fingerprint, cached: int) -> None:
        """The worker had only `cached` tokens of the prompt, so the unreported blocks past them are gone."""
        if self._holders:
            for key in prompt.keys_at(self.block_size)[cached // self.block_size :]:
                if self._holders.get(key) == 0:
                    del self._holders[key]

    def _store(self, event: BlocksStored, prompts: Iterable[Fingerprint]) -> None:
        size, blocks, key_of, holders = event.block_size, event.blocks, self._key_of, self._holders
        if size < 1 or not blocks or len(event.token_ids) < size:
            return
        if size != self.block_size:
            if holders and event.parent is not None:
                return
            self._clear()
            self.block_size = size
        parent = ROOT if event.parent is None else key_of.get(event.parent)
        if parent is None and (parent := self._adopt(event, prompts)) is None:
            return
        keys = block_keys(event.token_ids, size, parent).tolist()[: len(blocks)]
        if holders.keys().isdisjoint(keys):
            key_of.update(zip(blocks, keys, strict=False))
            holders.update(zip(keys, repeat(1)))
            return
        for block, key in zip(blocks, keys, strict=False):
            if block in key_of:
                self._repeats[block] = self._repeats.get(block, 0) + 1
            else:
                key_of[block] = key
                holders[key] = holders.get(key, 0) + 1

    def _adopt(self, event: BlocksStored, prompts: Iterable[Fingerprint]) -> int | None:
        """Finds the key of a parent that was stored before we listened, in the prompt that caused the event.

        Without this, a system prompt that is never evicted would hide all that follows it for good.
        """
        size = event.block_size
        for prompt in islice(prompts, MAX_PLACES):
            keys = prompt.keys_at(size)
            for place in places_of_block(event.token_ids, size, keys)[:MAX_PLACES]:
                tokens = prompt.ids[place * size : place * size + len(event.token_ids)]
                if event.parent is not None and tokens == event.token_ids[: len(tokens)]:
                    for key in keys[: place - 1]:
                        self._holders.setdefault(key, 0)
                    self._key_of[event.parent] = parent = keys[place - 1]
                    self._holders[parent] = self._holders.get(parent, 0) + 1
                    return parent
        return None

    def _remove(self, blocks: Sequence[int]) -> None:
        key_of, repeats, holders = self._key_of, self._repeats, self._holders
        for block in blocks:
            if repeats and block in repeats:
                if (count := repeats.pop(block)) > 1:
                    repeats[block] = count - 1
            elif (key := key_of.pop(block, None)) is not None and (count := holders.pop(key, 0)) > 1:
                holders[key] = count - 1

    def _clear(self) -> None:
        self._key_of.clear()
        self._repeats.clear()
        self._holders.clear()
