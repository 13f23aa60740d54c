"""One `Generate` call, in an engine's own messages."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from herder.core.prompt import TokenIds, pack_ids
from herder.sim.answer import Answer, Limits, Step, logprob_of, top_logprobs
from herder.sim.backend import Backend
from herder.sim.script import Reply, SimCall, refusal
from herder.wire.batches import ReceivedItem
from herder.wire.receiver import TensorReceiver


class Exchange(ABC):
    def __init__(self, backend: Backend, call: SimCall, context: Any) -> None:
        self.backend = backend
        self.call = call
        self.request = call.request
        self.context = context
        self.write = context.write
        self.produced: Counter[int] = Counter()
        """The tokens of each choice so far, for the engines that send running totals."""

    def prompt(self) -> TokenIds:
        if not self.request.HasField("tokenized"):
            raise refusal("Tokenized input must be provided")
        return pack_ids(self.request.tokenized.input_ids)

    def place(self) -> None:  # noqa: B027 (not every engine has ranks or handoffs)
        """Notes on the call the rank that the request asks for, and its part in a handoff."""

    async def media(self, receiver: TensorReceiver) -> Sequence[ReceivedItem]:
        return ()

    @abstractmethod
    def limits(self) -> Limits: ...

    def answers(self, reply: Reply) -> list[Answer]:
        return self.backend.answers(self.call, self.limits(), reply)

    @abstractmethod
    async def send(self, choice: int, position: int, step: Step, finished: Answer | None) -> None: ...

    async def aborted(self) -> None:  # noqa: B027
        """Tells a caller who still listens after `Abort`. By default the stream just ends."""

    def count(self, message: Any, completion_tokens: int) -> None:
        message.prompt_tokens = len(self.call.prompts[0])
        message.completion_tokens = completion_tokens
        message.cached_tokens = self.call.cached_tokens

    def score_output(self, scores: Any, ids: Sequence[int], top: int) -> None:
        """Fills an `OutputLogProbs`."""
        if ids:
            scores.token_ids.extend(ids)
            scores.token_logprobs.extend(map(logprob_of, ids))
            self._rank(scores, ids, top)

    def score_prompt(self, scores: Any, top: int, start: int = 0) -> None:
        """Fills an `InputLogProbs`. A worker that was handed the KV cache never saw the prompt's logits."""
        if not self.call.received and (ids := self.call.prompts[0][start:]):
            scores.token_ids.extend(ids)
            scores.token_logprobs.add()
            for id in ids[1:]:
                scores.token_logprobs.add(value=logprob_of(id))
            if top:
                scores.top_logprobs.add()
            self._rank(scores, ids[1:], top)

    def _rank(self, scores: Any, ids: Sequence[int], top: int) -> None:
        for id in ids if top else ():
            best, values = zip(*top_logprobs(id, top, self.call.tokenizer.vocab_size), strict=True)
            scores.top_logprobs.add(token_ids=best, values=values)

    def stop_token(self, finished: Answer) -> int | None:
        """The stop id or the end-of-sequence token that ended the answer."""
        last = finished.steps[-1].ids[-1:]
        by_token = not isinstance(finished.matched_stop, str) and finished.finish_reason != "length"
        stops = (finished.matched_stop, self.call.tokenizer.eos)
        return last[0] if by_token and last and last[0] in stops else None


def note_match(complete: Any, matched: int | str | None) -> None:
    if isinstance(matched, int):
        complete.matched_token_id = matched
    elif matched is not None:
        complete.matched_stop_str = matched


def plain_reason(finished: Answer) -> str:
    """Only vLLM passes any reason through. The others fail the call, or say `stop`."""
    if finished.finish_reason == "error":
        raise refusal("The engine failed the request", 500)
    return finished.finish_reason if finished.finish_reason in ("length", "abort") else "stop"
