"""What the token lane needs from a model's format."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from herder.core.events import Events
from herder.core.job import JobEnd, Logprob
from herder.core.prompt import Prompt, TokenIds
from herder.core.request import Request

if TYPE_CHECKING:
    from herder.formats.chat.options import ChatOptions
    from herder.formats.draft import Draft
    from herder.formats.markup import Markup
    from herder.formats.room import Room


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
    media_files: Mapping[str, bytes]
    """The configuration that says how media is preprocessed; empty for a model of text alone."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def with_options(self, options: "ChatOptions") -> "ModelFormat":
        """With other parsers. It shares the tokenizer and the fingerprint, and is quick to make."""

    def render(
        self, request: Request, markup: "Markup | None" = None, room: "Room | None" = None
    ) -> list[Prompt]:
        """One prompt for messages, or one for each plain prompt. Safe to call from several threads.

        It refuses media. In messages, the tokens that `markup` reserves stay text.
        A prompt that is far beyond `room` is refused before all of it is tokenized.
        """

    def draft(self, request: Request, markup: "Markup") -> "Draft":
        """For messages with media, all of whose modalities `markup` has a mark for."""

    def probe_markup(self) -> "Markup": ...

    def reader(self, request: Request, prompt: Prompt, choice: int, events: Events) -> Reader: ...
