"""One choice of a request, from its prompt to its last token."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from herder.core.errors import HerderError
from herder.core.job import Logprob
from herder.core.prompt import TokenIds
from herder.core.request import Beams
from herder.worker.media import PromptMedia

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Checked, and with every default filled in."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    filtered_logprobs: bool = False
    beams: Beams | None = None

    def ending(self, token: int) -> "Finish | None":
        if token in self.eos_token_ids:
            return Finish("stop")
        return Finish("stop", token) if token in self.stop_token_ids else None


class Grammar(Protocol):
    def allowed(self) -> bytes:
        """One byte a token, zero where it is forbidden."""

    def accept(self, token: int) -> bool:
        """True for an end token where the grammar allows nothing else."""


class StopStrings(Protocol):
    def match(self, token: int, armed: bool) -> str | None:
        """The stop string that this token completes. Only the text is noted unless `armed`."""


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None


@dataclass(frozen=True)
class Sample:
    token: int
    logprob: Logprob | None = None
    finish: Finish | None = None
    logits: "Tensor | None" = None
    """Kept only for `Sequence.on_prefilled`."""


@dataclass(frozen=True, eq=False)
class Arrival:
    """A prompt as another worker computed it, from the token `start` on."""

    start: int
    cache: "Tensor"
    logits: "Tensor"

    def since(self, position: int) -> "Arrival":
        return Arrival(position, self.cache[position - self.start :], self.logits)


@dataclass(frozen=True)
class Candidate:
    """One way for a beam to go on."""

    score: float
    """Its logprob after biases and penalties."""
    logprob: Logprob


Outcome = Sample | list[Candidate] | HerderError | None
"""What a step gave one sequence. None means that more of its prompt is left."""


class Sequence:
    def __init__(
        self,
        prompt: TokenIds,
        params: SamplingParams,
        grammar: Grammar | None = None,
        stop_strings: StopStrings | None = None,
        media: PromptMedia | None = None,
    ) -> None:
        self.ids = prompt[:]
        self.prompt_length = len(prompt)
        self.media = media
        self.params = params
        self.grammar = grammar
        self.stop_strings = stop_strings
        self.prompt_logprobs = None if params.prompt_logprobs is None else [Logprob(prompt[0], None)]
        self.seniority = 0
        """Its place in the order of arrival, which a beam passes on to its children."""
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.computed = 0
        """How many of `ids` have their keys and values in `blocks`."""
        self.cached_tokens: int | None = None
        """How much of the prompt was in the cache when the sequence first ran."""
        self.arrival: Arrival | None = None
        self.on_prefilled: Callable[[Tensor], None] | None = None
        """Is given the first token's logits, while `blocks` hold the prompt."""

    @property
    def generated(self) -> int:
        return len(self.ids) - self.prompt_length

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. The rest must run, because their logits are needed."""
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length:
            return len(self.prompt_logprobs) - 1
        return len(self.ids) - 1

    def branch(self, token: int) -> "Sequence":
        """A beam that goes on with this token. It holds no blocks yet."""
        child = copy.copy(self)
        child.ids, child.block_keys = self.ids[:], self.block_keys[:]
        child.ids.append(token)
        child.blocks, child.computed = [], 0
        return child

    def media_identities(self, start: int, end: int) -> tuple[tuple[str, int], ...]:
        return self.media.identities(start, end) if self.media else ()

    def judge(self, token: int) -> Finish | None:
        """Shows a new token to the grammar and the stop rules, before it joins `ids`."""
        params = self.params
        if self.grammar and self.grammar.accept(token):
            return params.ending(token) or Finish("stop")
        if ending := params.ending(token):
            return ending
        if self.stop_strings and (
            stop := self.stop_strings.match(token, self.generated >= params.min_tokens)
        ):
            return Finish("stop", stop)
        return Finish("length") if self.generated + 1 >= params.max_tokens else None
