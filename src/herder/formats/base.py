"""What the token lane needs from a model's format."""

from collections.abc import Sequence
from typing import Protocol

from herder.core.events import Events
from herder.core.job import JobEnd, Logprob
from herder.core.prompt import Prompt, TokenIds
from herder.core.request import Request


class Tokenizer(Protocol):
    """Safe to use from several threads."""

    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""

    def encode(self, text: str, add_special_tokens: bool = False) -> TokenIds: ...

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str: ...


class Reader(Protocol):
    """Turns one choice's token ids into all of its events, from `begin` to `finish`."""

    completion_tokens: int
    """The tokens read, up to and including the one that ended the choice."""

    @property
    def reasoning_tokens(self) -> int: ...

    def begin(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None: ...

    def feed(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        """Returns False once it has finished the choice itself, as on a stop string."""

    def finish(self, end: JobEnd) -> None:
        """The engine ended the job. Not called after `feed` returned False."""


class ModelFormat(Protocol):
    fingerprint: str
    """Equal for formats that give the same prompts, wherever their files came from."""
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    """From `generation_config.json`, under `Sampling`'s names."""
    context_length: int | None

    @property
    def tokenizer(self) -> Tokenizer: ...

    def render(self, request: Request) -> list[Prompt]:
        """One prompt for messages, or one for each plain prompt. Safe to call from several threads."""

    def reader(self, request: Request, prompt: Prompt, choice: int, events: Events) -> Reader: ...
