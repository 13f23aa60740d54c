"""A model of one inference engine: its timing and its cache, with no I/O and no output text."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from herder.core.cache_events import CacheBatch, CacheCleared, CacheEvent
from herder.core.capabilities import Load
from herder.core.prompt import TokenIds
from herder.sim.cache import BlockCache


class Clock(Protocol):
    """An asyncio loop is one."""

    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[[], None], /) -> object: ...


@dataclass(frozen=True, kw_only=True)
class EngineModel:
    """Times are in seconds. With the defaults, nothing takes any time."""

    block_size: int = 16
    cache_blocks: int = 4096
    prefill_rate: float = math.inf
    """Uncached tokens a second, one prompt at a time."""
    step: float = 0.0
    """A decode step takes `step * (1 + batch / slowdown)`."""
    slowdown: float = math.inf
    prefill_drag: float = 0.0
    """A step that starts during a prefill takes `1 + prefill_drag` times as long."""
    warm_up: float = 0.0
    """For this long after the start, or after `SimEngine.warm_up()`, prefill is faster."""
    warm_up_speedup: float = 6.0
    max_running: int | None = None
    wait_for_blocks: bool = False
    """Whether a prompt waits while running requests pin the room it needs; if not, it is cached in part."""


@dataclass(eq=False, slots=True)
class Generation:
    ids: TokenIds
    output_tokens: int
    on_token: "Callable[[Generation], None]"
    arrived: float
    blocks: list[int]
    held: list[int]
    received: bool = False
    """Whether another worker computed its prompt."""
    cached_tokens: int = 0
    produced: int = 0
    finished: bool = False


@dataclass(slots=True)
class Totals:
    requests: int = 0
    aborted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    prefill_seconds: float = 0.0
    steps: int = 0
    step_seconds: float = 0.0
    lost_seconds: float = 0.0
    """Time that decoding never made up, because the clock's timers fired late."""


class SimEngine:
    def __init__(
        self, clock: Clock, model: EngineModel, on_cache: Callable[[CacheBatch], None] | None = None
    ) -> None:
        self.model = model
        self.cache = BlockCache(model.cache_blocks, model.block_size)
        self.totals = Totals()
        self.next_sequence = 0
        """The number of the next batch of KV events."""
        self._clock = clock
        self._on_cache = on_cache
        self._waiting: deque[Generation] = deque()
        self._prefilling: Generation | None = None
        self._prefill_due = -math.inf
        self._decoding: dict[Generation, None] = {}
        self._step_due: float | None = None
        self.warm_up()

    def warm_up(self) -> None:
        self._warm_until = self._clock.time() + self.model.warm_up

    def submit(
        self,
        ids: TokenIds,
        output_tokens: int,
        on_token: Callable[[Generation], None],
        received: bool = False,
    ) -> Generation:
        """Calls `on_token` for each token, never from within this call. At the last, `finished` is set."""
        generation = Generation(
            ids, output_tokens, on_token, self._clock.time(), self.cache.blocks_of(ids), [], received
        )
        self.totals.requests += 1
        self._waiting.append(generation)
        self._start_prefill(generation.arrived)
        return generation

    def abort(self, generation: Generation) -> None:
        if generation.finished:
            return
        self.totals.aborted += 1
        if generation is self._prefilling:
            self._prefilling = None
        elif generation not in self._decoding:
            self._waiting.remove(generation)
        self._retire(generation)
        self._start_prefill(self._clock.time())

    def pin(self, ids: TokenIds) -> Callable[[], None]:
        """Keeps what is cached of a prompt until the result is called."""
        blocks = self.cache.match(self.cache.blocks_of(ids))
        self.cache.pin(blocks)
        return lambda: self.cache.unpin(blocks)

    def flush(self) -> bool:
        """Empties the cache, unless requests are running or hold blocks."""
        if self.running or self.cache.pinned:
            return False
        self.cache.drop_idle()
        self._publish([CacheCleared()])
        return True

    @property
    def running(self) -> int:
        return len(self._decoding) + (self._prefilling is not None)

    def load(self) -> Load:
        size = self.model.block_size
        usage = self.cache.pinned / max(self.cache.capacity, 1)
        batch = len(self._decoding)
        return Load(
            num_running_reqs=self.running,
            num_waiting_reqs=len(self._waiting),
            num_waiting_uncached_tokens=sum(
                len(waiting.ids) - len(self.cache.match(waiting.blocks)) * size for waiting in self._waiting
            ),
            num_total_reqs=self.running + len(self._waiting),
            num_used_tokens=self.cache.pinned * size,
            max_total_num_tokens=self.cache.capacity * size,
            token_usage=usage,
            gen_throughput=batch / self._step_seconds() if self.model.step else 0.0,
            cache_hit_rate=self.totals.cached_tokens / max(self.totals.prompt_tokens, 1),
            utilization=usage,
            max_running_requests=self.model.max_running or 0,
        )

    def _start_prefill(self, free_since: float) -> None:
        if self._prefilling is not None or not self._waiting or not self._admits(self._waiting[0]):
            return
        model = self.model
        generation = self._prefilling = self._waiting.popleft()
        generation.held = self.cache.match(generation.blocks)
        self.cache.pin(generation.held)
        # The last token is always computed, since its logits are needed.
        usable = max(len(generation.ids) - 1, 0) // model.block_size
        generation.cached_tokens = min(len(generation.held), usable) * model.block_size
        if generation.received:
            generation.cached_tokens = len(generation.ids) - 1

        # Counting from when the work could have begun keeps late timers from lowering the rate.
        start = max(free_since, generation.arrived)
        seconds = (len(generation.ids) - generation.cached_tokens) / model.prefill_rate
        seconds -= min(seconds / model.warm_up_speedup, max(self._warm_until - start, 0)) * (
            model.warm_up_speedup - 1
        )
        self.totals.prefill_seconds += seconds
        self._prefill_due = start + seconds
        self._clock.call_later(
            max(self._prefill_due - self._clock.time(), 0), lambda: self._end_prefill(generation)
        )

    def _admits(self, generation: Generation) -> bool:
        if self.model.max_running and len(self._decoding) >= self.model.max_running:
            return False
        return not (self.model.wait_for_blocks and self._decoding) or self.cache.has_room(generation.blocks)

    def _end_prefill(self, generation: Generation) -> None:
        if generation.finished:
            return
        self.totals.prompt_tokens += len(generation.ids)
        self.totals.cached_tokens += generation.cached_tokens
        if events := self.cache.extend(generation.held, generation.blocks, generation.ids):
            self._publish(events)
        ended = self._prefill_due
        self._prefilling = None
        self._decoding[generation] = None
        self._emit(generation)
        self._start_prefill(ended)
        if self._step_due is None:
            self._schedule_step(self._clock.time())

    def _step_seconds(self) -> float:
        model = self.model
        drag = model.prefill_drag if self._prefilling is not None else 0
        return model.step * (1 + len(self._decoding) / model.slowdown) * (1 + drag)

    def _schedule_step(self, start: float) -> None:
        if not self._decoding:
            self._step_due = None
            return
        now = self._clock.time()
        seconds = self._step_seconds()
        self._step_due = max(start + seconds, now)
        self.totals.steps += 1
        self.totals.step_seconds += seconds
        self.totals.lost_seconds += self._step_due - (start + seconds)
        self._clock.call_later(self._step_due - now, self._step)

    def _step(self) -> None:
        assert self._step_due is not None
        for generation in tuple(self._decoding):
            if not generation.finished:
                self._emit(generation)
        self._start_prefill(self._clock.time())
        self._schedule_step(self._step_due)

    def _emit(self, generation: Generation) -> None:
        generation.produced += 1
        self.totals.output_tokens += 1
        if generation.produced >= generation.output_tokens:
            self._retire(generation)
        generation.on_token(generation)

    def _retire(self, generation: Generation) -> None:
        generation.finished = True
        self._decoding.pop(generation, None)
        self.cache.unpin(generation.held)

    def _publish(self, events: list[CacheEvent]) -> None:
        if self._on_cache is not None:
            self._on_cache(CacheBatch(self.next_sequence, events))
        self.next_sequence += 1
