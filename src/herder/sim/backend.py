"""The part of a simulated worker that every protocol shares: it plays answers at the engine's pace.

A front describes a request on a `SimCall`, its part in a handoff included, and then:

    with backend.recording(call):
        await backend.admit(call, prompts)
        reply = backend.script.next_reply(call)
        await backend.play(call, reply, backend.answers(call, limits, reply), send)

`play` waits for the other legs and hands over to them. Each step may raise `Interrupted`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TypeAlias

from msgspec import structs

from herder.core.cache_events import CacheBatch
from herder.core.capabilities import Load
from herder.core.prompt import TokenIds
from herder.sim.answer import Answer, Limits, Step, answer
from herder.sim.engine import Generation, SimEngine
from herder.sim.fabric import Fabric
from herder.sim.legs.base import Leg, Station
from herder.sim.legs.parallel import ParallelLeg, offer_embedding
from herder.sim.legs.sequential import CONNECTORS, SequentialLeg
from herder.sim.script import Interrupted, Reply, Script, SimCall, refusal
from herder.sim.spec import SimSpec
from herder.sim.tokenizer import load_tokenizer

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_MESSAGES = 2**20
"""For one call, whose answers are all worked out before the first is sent."""

Send: TypeAlias = Callable[[int, int, Step, Answer | None], Awaitable[None]]
"""Takes the choice, the step's position and the step; with a choice's last step, its answer too."""


def checked_logprobs(count: int) -> int:
    if not 0 <= count <= MAX_LOGPROBS:
        raise refusal(f"Requested logprobs of {count}, which is not between 0 and {MAX_LOGPROBS}")
    return count


class Backend:
    def __init__(self, spec: SimSpec) -> None:
        self.spec = spec
        self.tokenizer = load_tokenizer(spec.tokenizer, spec.chat_template)
        self.script = Script()
        self.calls: list[SimCall] = []
        self.open_calls: set[SimCall] = set()
        self.subscribers: set[Callable[[CacheBatch], None]] = set()
        self.profiling: dict[str, object] | None = None
        self.awake = asyncio.Event()
        self.station = Station(spec, spec.fabric or Fabric())
        self.ipc_path = spec.ipc_path
        """If none is given, the first start chooses one, which later starts keep."""
        self._legs: dict[SimCall, Leg] = {}

    def boot(self) -> None:
        """Resets what a restarted process would lose."""
        spec, loop = self.spec, asyncio.get_running_loop()
        self.station.fabric.drop_all_of(self.station.engine_id)
        self.engines = [
            SimEngine(loop, spec.engine, partial(self._publish, rank) if spec.kv_events else None)
            for rank in range(spec.ranks)
        ]
        self.engine = self.engines[0]
        self.healthy = True
        self.awake.set()

    def load(self, rank: int = 0) -> Load:
        """A call whose output is withheld still counts as running."""
        load = self.engines[rank].load()
        total = max(load.num_total_reqs, self._open_on(rank))
        running = total - load.num_waiting_reqs
        return structs.replace(load, dp_rank=rank, num_total_reqs=total, num_running_reqs=running)

    def loads(self) -> list[Load]:
        return [self.load(rank) for rank in range(self.spec.ranks)]

    def flush(self) -> bool:
        return all([engine.flush() for engine in self.engines])  # noqa: C419 (every rank is asked)

    @contextmanager
    def recording(self, call: SimCall) -> Iterator[None]:
        self.calls.append(call)
        del self.calls[: max(len(self.calls) - self.spec.kept_calls, 0)]
        self.open_calls.add(call)
        try:
            yield
            call.outcome = call.outcome or "ended"
        except (asyncio.CancelledError, ConnectionError):
            call.outcome = call.outcome or "aborted"
            raise
        finally:
            call.outcome = call.outcome or "failed"
            self.open_calls.discard(call)
            if leg := self._legs.pop(call, None):
                leg.close(ended=call.outcome == "ended")

    async def admit(self, call: SimCall, prompts: Sequence[TokenIds]) -> None:
        call.prompts = prompts
        self._legs[call] = self._leg_of(call)
        if call.rank is None:
            call.rank = min(range(self.spec.ranks), key=self._open_on) if self.spec.ranks > 1 else 0
        call.hold = self.script.holds.take()
        call.failure = self.script.next_failure()
        await self.checkpoint(call, None)
        if not 0 <= call.rank < self.spec.ranks:
            raise refusal(f"data_parallel_rank {call.rank} is out of range [0, {self.spec.ranks}).")
        for prompt in prompts:
            self._check(prompt)

    async def encode(self, call: SimCall, room: int) -> None:
        """In place of `admit` and `play`: leaves the embedding of the call's one item in a room."""
        await self.admit(call, [])
        await self.checkpoint(call, 0)
        offer_embedding(self.station, call, room)
        await self.checkpoint(call, 1)

    async def checkpoint(self, call: SimCall, sent: int | None) -> None:
        """Waits or fails, if that is due after this many messages (None: before the head)."""
        if call.hold is not None and call.hold.after == sent:
            with suppress(TimeoutError):
                async with asyncio.timeout(call.hold.seconds):
                    await call.hold.released.wait()
        await self.awake.wait()
        if call.failure is not None and call.failure.after == sent:
            raise Interrupted(call.failure)

    def answers(self, call: SimCall, limits: Limits, reply: Reply) -> list[Answer]:
        """`n` choices for the first prompt, then `n` for the next."""
        if self.spec.embedding_model:
            raise refusal("This model does not support generation")
        if limits.max_tokens is not None and limits.max_tokens < 1:
            raise refusal(f"max_tokens must be at least 1, got {limits.max_tokens}.")
        if limits.max_tokens is not None and limits.min_tokens > limits.max_tokens:
            raise refusal(f"min_tokens must be less than or equal to max_tokens={limits.max_tokens}.")
        if not 1 <= limits.n <= MAX_CHOICES:
            raise refusal(f"n must be between 1 and {MAX_CHOICES}, got {limits.n}.")
        if "" in limits.stop:
            raise refusal("stop cannot contain an empty string.")
        if call.leg == "prefill" and self.spec.runtime != "vllm":
            limits = replace(limits, max_tokens=1, min_tokens=0)
        seeded = [replace(limits, seed=limits.seed + choice) for choice in range(limits.n)]
        answers, messages = [], 0
        for prompt, each in product(call.prompts, seeded):
            answers.append(
                answer(self.tokenizer, prompt, each, self.spec.context_length - len(prompt), reply)
            )
            if (messages := messages + len(answers[-1].steps)) > MAX_MESSAGES:
                raise refusal(f"The simulator answers one request with at most {MAX_MESSAGES} tokens.")
        return answers

    async def play(self, call: SimCall, reply: Reply, answers: Sequence[Answer], send: Send) -> None:
        due: asyncio.Queue[tuple[int, int]] = asyncio.Queue()  # Never longer than the answers.
        n = len(answers) // len(call.prompts)
        prompts = [call.prompts[choice // n] for choice in range(len(answers))]
        leg, engine = self._legs[call], self.engines[call.rank or 0]
        received = [await leg.prepare(choice, prompt) for choice, prompt in enumerate(prompts)]
        call.received = any(received)
        call.cached_tokens = reply.cached_tokens or 0
        # vLLM counts what it was handed as cached; the others leave the count to prefill.
        counts = reply.cached_tokens is None and (call.leg != "decode" or self.spec.runtime == "vllm")

        def on_token(choice: int, generation: Generation) -> None:
            if generation.produced == 1 and choice % n == 0 and counts:
                call.cached_tokens += generation.cached_tokens
            due.put_nowait((choice, generation.produced - 1))

        generations = [
            engine.submit(prompts[choice], len(each.steps), partial(on_token, choice), received[choice])
            for choice, each in enumerate(answers)
        ]
        try:
            for sent in range(sum(len(each.steps) for each in answers)):
                choice, position = await due.get()
                await self.checkpoint(call, sent)
                steps = answers[choice].steps
                last = position == len(steps) - 1
                if last and call.leg == "prefill":
                    leg.hand_over(choice, prompts[choice], partial(engine.pin, prompts[choice]))
                    await self.checkpoint(call, sent + 1)
                call.sent += steps[position].ids
                await send(choice, position, steps[position], answers[choice] if last else None)
        finally:
            for generation in generations:
                engine.abort(generation)

    def _leg_of(self, call: SimCall) -> Leg:
        if self.spec.connector in CONNECTORS:
            return SequentialLeg(self.station, call)
        return (
            Leg() if self.spec.connector or self.spec.role == "regular" else ParallelLeg(self.station, call)
        )

    def _open_on(self, rank: int) -> int:
        if self.spec.ranks == 1:
            return len(self.open_calls)
        return sum(call.rank == rank for call in self.open_calls)

    def _check(self, prompt: TokenIds) -> None:
        if not prompt:
            raise refusal("The decoder prompt cannot be empty")
        if len(prompt) >= self.spec.context_length:
            raise refusal(
                f"The decoder prompt (length {len(prompt)}) is longer than "
                f"the maximum model length of {self.spec.context_length}."
            )
        if max(prompt) >= self.tokenizer.vocab_size:
            raise refusal(f"Token id {max(prompt)} is out of vocabulary")

    def _publish(self, rank: int, batch: CacheBatch) -> None:
        batch = structs.replace(batch, dp_rank=rank)
        for subscriber in self.subscribers:
            subscriber(batch)
