"""What chat and completions replies share: the envelope, usage, and the stream of chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct, field
from msgspec.json import encode

from herder.api.collector import Answer, Collector
from herder.api.fields import Fields
from herder.api.logprobs import ranked_prompt
from herder.api.openai_errors import error_body, error_event
from herder.api.sampling import read_alternatives
from herder.api.sse import DONE, HEARTBEAT, HOLE, data_event
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.events import Finish, Output, PromptEcho, TokenLogprob, Usage
from herder.core.request import Request

Json = dict[str, object]


class Extras(Struct, frozen=True, kw_only=True):
    """What the caller wants beside the text."""

    usage: bool = False
    running_usage: bool = False
    token_ids: bool = False
    prompt_logprobs: int | None = None

    @classmethod
    def read(cls, fields: Fields, stream: bool) -> "Extras":
        usage = running_usage = False
        if options := fields.child("stream_options"):
            usage = options.flag("include_usage")
            running_usage = options.flag("continuous_usage_stats") and usage and stream
            options.close(hints=("include_obfuscation",))
        return cls(
            usage=usage,
            running_usage=running_usage,
            token_ids=fields.flag("return_token_ids"),
            prompt_logprobs=read_alternatives(fields, "prompt_logprobs"),
        )

    @property
    def needs_ids(self) -> bool:
        return self.token_ids or self.running_usage

    def of_prompt(self, prompt: PromptEcho) -> Json:
        fields: Json = {}
        if self.token_ids:
            fields["prompt_token_ids"] = list(prompt.ids)
        if self.prompt_logprobs is not None:
            fields["prompt_logprobs"] = ranked_prompt(prompt.logprobs or (), self.prompt_logprobs)
        return fields


def envelope(call: Call, request: Request, kind: str) -> Json:
    return {"id": call.id, "object": kind, "created": int(time.time()), "model": request.model}


def usage_fields(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def choice_fields(index: int, content: Json) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": None} | content


def finish_fields(reason: str, finish: Finish) -> Json:
    fields: Json = {"finish_reason": reason}
    if finish.matched is not None:
        fields["matched_stop"] = finish.matched
    if finish.cumulative_logprob is not None:
        fields["cumulative_logprob"] = finish.cumulative_logprob
    return fields


def whole_reply(
    call: Call,
    output: Output,
    request: Request,
    kind: str,
    choice: Callable[[int, Answer], Json],
    of_prompt: Callable[[PromptEcho], Json] | None = None,
) -> Collector:
    """`of_prompt` gives the fields that stand beside the choices."""

    def body(answers: list[Answer], usage: Usage) -> Json:
        return {
            **envelope(call, request, kind),
            "choices": [choice(index, answer) for index, answer in enumerate(answers)],
            "usage": usage_fields(usage),
            **(of_prompt(answers[0].prompt) if of_prompt else {}),
        }

    return Collector(output, request.choices, body, error_body)


class _Progress(Struct):
    """A choice's usage so far, and the ids and logprobs that wait for its next chunk."""

    usage: Usage = field(default_factory=Usage)
    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)


class ChunkStream(ABC):
    """A streaming sink, less the wording of a choice's content."""

    def __init__(self, call: Call, output: Output, request: Request, extras: Extras, kind: str) -> None:
        self._output = output
        self._extras = extras
        self._envelope = envelope(call, request, kind)
        self._text_only = request.sampling.logprobs is None and not extras.needs_ids
        self._progress = [_Progress() for _ in range(request.choices)]
        self._frames: dict[int, list[bytes]] = {}

    @abstractmethod
    def _content(self, choice: int, text: str | msgspec.Raw) -> Json:
        """The fields that carry more of the open part."""

    @abstractmethod
    def _word_logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> Json: ...

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        self._progress[choice].usage = Usage(len(prompt.ids), cached_tokens=prompt.cached_tokens)

    def delta(self, choice: int, text: str) -> None:
        if self._text_only:
            self._output.write(encode(text).join(self._frames[choice]))
        else:
            self._output.write(self._chunk(choice, self._content(choice, text)))

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        progress = self._progress[choice]
        progress.usage.completion_tokens += len(ids)
        if self._extras.token_ids:
            progress.ids.extend(ids)

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        if not self._text_only:
            self._progress[choice].logprobs.extend(entries)

    def heartbeat(self) -> None:
        self._output.write(HEARTBEAT)

    def end(self, usage: Usage) -> None:
        if self._extras.usage:
            self._output.write(
                data_event({**self._envelope, "choices": [], "usage": usage_fields(usage)}) + DONE
            )
        else:
            self._output.write(DONE)

    def fail(self, error: HerderError) -> None:
        self._output.write(error_event(error))

    def _frame_part(self, choice: int) -> None:
        """Builds, once for the part just opened, the bytes before and after each delta's text."""
        if self._text_only:
            self._frames[choice] = self._chunk(choice, self._content(choice, msgspec.Raw(HOLE))).split(HOLE)

    def _chunk(self, choice: int, content: Json, beside_choices: Json | None = None) -> bytes:
        fields = choice_fields(choice, content)
        progress = self._progress[choice]
        if progress.logprobs:
            fields["logprobs"] = self._word_logprobs(choice, progress.logprobs)
            progress.logprobs = []
        if progress.ids:
            fields["token_ids"] = progress.ids
            progress.ids = []
        chunk = {**self._envelope, "choices": [fields], **(beside_choices or {})}
        if self._extras.running_usage:
            chunk["usage"] = usage_fields(progress.usage)
        return data_event(chunk)
