"""The path of every generated token: detokenize, look for stop strings, write parts."""

from collections.abc import Sequence

from herder.core.events import Events, Finish, FinishReason, PromptEcho, TokenLogprob
from herder.core.job import JobEnd, Logprob
from herder.core.prompt import Prompt
from herder.core.request import Request
from herder.formats.detokenizer import Vocabulary
from herder.formats.parts import PartWriter
from herder.formats.stops import StopMatcher


class TextReader:
    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_token_ids: frozenset[int],
        request: Request,
        prompt: Prompt,
        choice: int,
        events: Events,
        parts: PartWriter,
    ) -> None:
        self.completion_tokens = 0
        self._vocabulary = vocabulary
        self._prompt = prompt
        self._choice = choice
        self._events = events
        self._parts = parts

        decoding, sampling = request.decoding, request.sampling
        self._tells_ids = decoding.token_ids
        self._tells_logprobs = sampling.logprobs is not None
        sums = sampling.beams or (sampling.logprobs_mode and self._tells_logprobs)
        self._cumulative = 0.0 if sums else None
        self._include_stop = decoding.include_stop
        self._min_tokens = sampling.min_tokens
        self._stops = StopMatcher(decoding.stop, decoding.include_stop) if decoding.stop else None
        self._stop_tokens = frozenset(sampling.stop_token_ids)
        self._final_tokens = self._stop_tokens if sampling.ignore_eos else self._stop_tokens | eos_token_ids
        # Only the engine's next message shows whether such a token really was the last.
        self._maybe_final: int | None = None
        self._plain = not (decoding.stop or decoding.token_ids)
        """Nothing is looked for or held back, as in most answers."""

        skipped = vocabulary.special_ids if decoding.skip_special_tokens else frozenset()
        # The caller never sees these, so its stop strings cannot mean them.
        self._markers = skipped & parts.kept_tokens
        if self._markers:
            skipped -= self._markers
        starts_turn = not request.prompts and request.templating.add_generation_prompt
        self._detokenizer = vocabulary.detokenizer(skipped, () if starts_turn else prompt.ids)

    @property
    def reasoning_tokens(self) -> int:
        return self._parts.reasoning_tokens

    def begin(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        logprobs = None if prompt_logprobs is None else self._with_pieces(prompt_logprobs)
        self._events.begin(
            self._choice, PromptEcho(self._prompt.ids, cached_tokens, self._prompt.echo, logprobs)
        )

    def feed(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        if self._plain and len(ids) == 1 and (token := ids[0]) not in self._final_tokens and not logprobs:
            self.completion_tokens += 1
            if self._parts.write([self._detokenizer.step(token)]):
                return True
            self._end("stop", None)
            return False
        stops = self._stops
        before = self.completion_tokens
        pieces = []
        matched = None
        for token in ids:
            self.completion_tokens += 1
            piece = "" if self._maybe_final is None else self._release_final()
            if token in self._final_tokens:
                self._maybe_final, self._plain = token, False
            else:
                piece += self._detokenizer.step(token)
            if stops is None:
                pieces.append(piece)
            elif token in self._markers:
                pieces.append(stops.flush() + piece)
            else:
                pieces.append(stops.feed(piece, self.completion_tokens > self._min_tokens))
                if (matched := stops.matched) is not None:
                    break
        if self._tells_ids and ids:
            self._events.token_ids(self._choice, ids[: self.completion_tokens - before])
        if logprobs:
            self._score(logprobs[: self.completion_tokens - before])
        if self._parts.write(pieces) and matched is None:
            return True
        self._end("stop", matched)
        return False

    def finish(self, end: JobEnd) -> None:
        reason: FinishReason = end.reason
        stop_token = self._maybe_final if end.stop_token is None else end.stop_token
        matched: str | int | None = (
            stop_token if reason == "stop" and stop_token in self._stop_tokens else None
        )
        text = self._release_final() if self._include_stop or reason != "stop" else ""
        text += self._detokenizer.flush()
        if self._stops is not None:
            text = self._stops.feed(text, self.completion_tokens > self._min_tokens) + self._stops.flush()
            if self._stops.matched is not None:
                reason, matched = "stop", self._stops.matched
        if text:
            # This text belongs to tokens that were counted already.
            counted = self._parts.reasoning_tokens
            self._parts.write([text])
            self._parts.reasoning_tokens = counted
        self._end(reason, matched)

    def _score(self, logprobs: Sequence[Logprob]) -> None:
        if self._cumulative is not None:
            self._cumulative += sum(each.logprob or 0.0 for each in logprobs)
        if self._tells_logprobs:
            self._events.logprobs(self._choice, self._with_pieces(logprobs))

    def _release_final(self) -> str:
        token, self._maybe_final = self._maybe_final, None
        return "" if token is None else self._detokenizer.step(token)

    def _end(self, reason: FinishReason, matched: str | int | None) -> None:
        finish = Finish(self._parts.end(reason), matched, self.completion_tokens, self._cumulative)
        self._events.finish(self._choice, finish)

    def _with_pieces(self, logprobs: Sequence[Logprob]) -> list[TokenLogprob]:
        piece = self._vocabulary.piece
        return [
            TokenLogprob(
                entry.id,
                piece(entry.id),
                entry.logprob,
                tuple([TokenLogprob(token, piece(token), value) for token, value in entry.alternatives]),
            )
            for entry in logprobs
        ]
