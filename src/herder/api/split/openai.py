"""Chat and completions."""

from herder.api.openai_relay import usage_of
from herder.api.split.base import Fields, Json, Prefilled, SplitBody, is_batch, objects, sample_seed, without
from herder.core.events import Usage

NOT_FOR_PREFILL = ("stream_options",)
NOT_FOR_ONE_TOKEN = ("max_completion_tokens", "min_tokens", "stop", "stop_token_ids")
SCORE_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class OpenAiSplit(SplitBody):
    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.samples = int(self._value("n") or 1)
        prompt, seed = self._value("prompt") if "messages" not in self._fields else None, self._value("seed")
        prompts: list[Fields] = [{"prompt": each} for each in prompt or ()] if is_batch(prompt) else [{}]
        samples: list[Fields] = [{}]
        if self.samples > 1:
            seeds = [
                {} if seed is None else {"seed": sample_seed(int(seed), each)} for each in range(self.samples)
            ]
            samples = [{"n": 1, **each} for each in seeds]
        self.strands = [{**self._fields, **each, **sample} for each in prompts for sample in samples]
        self._name_strands()
        self._echoes = (
            prompt is not None and bool(self._value("echo")) and self._value("logprobs") is not None
        )
        self._only_echoes = self._echoes and self._value("max_tokens") == 0
        self._envelope: Json = {}
        self._usages: dict[int, Json] = {}
        self._echoed: dict[int, int] = {}
        """The characters of prompt that came before each strand's own text."""

    @property
    def scores_prompt(self) -> bool:
        return self._echoes or self._value("prompt_logprobs") is not None

    def for_prefill(self, strand: int, one_token: bool) -> Fields:
        fields = without(self.strands[strand], *NOT_FOR_PREFILL) | {"stream": False}
        if one_token:
            return without(fields, *NOT_FOR_ONE_TOKEN) | {"max_tokens": 1, "ignore_eos": True}
        return fields | {"max_tokens": 1} if self._only_echoes else fields

    def for_decode(self, strand: int) -> Fields:
        """Decode never sees the prompt's logits."""
        fields = without(self.strands[strand], "prompt_logprobs", *["echo"] * self._echoes)
        return fields | {"max_tokens": 1} if self._only_echoes else fields

    def usage(self, reply: Json) -> Usage | None:
        return usage_of(reply["usage"]) if isinstance(reply.get("usage"), dict) else None

    def cached_tokens(self, reply: Json) -> int | None:
        usage = self.usage(reply)
        return usage.cached_tokens if usage and reply["usage"].get("prompt_tokens_details") else None

    def amend(self, strand: int, piece: Json, prefilled: Prefilled) -> bool:
        self._envelope = self._envelope or {name: piece[name] for name in piece.keys() - {"choices", "usage"}}
        if "id" in piece:
            piece["id"] = self._envelope.get("id")
        for choice in objects(piece.get("choices")):
            choice["index"] = strand
            self._add_scores(strand, piece, choice, prefilled.reply)
        if usage := self.usage(piece):
            cached = min(prefilled.usage.cached_tokens, usage.prompt_tokens) if prefilled.usage else 0
            details = piece["usage"].get("prompt_tokens_details")
            if details or cached:
                details = details if isinstance(details, dict) else {}
                piece["usage"]["prompt_tokens_details"] = details | {"cached_tokens": cached}
            self._usages[strand] = piece["usage"]
            if self.merges and self.streams:
                piece["usage"] = self._total()
        return not (self.merges and usage and not piece.get("choices"))

    def join(self, replies: list[Json]) -> Json:
        if not self.merges:
            return replies[0]
        choices = [choice for reply in replies for choice in objects(reply.get("choices"))]
        return replies[0] | {"choices": choices} | ({"usage": self._total()} if self._usages else {})

    def closing_events(self) -> list[Json]:
        if not (self.merges and self._usages):
            return []
        return [self._envelope | {"choices": [], "usage": self._total()}]

    def _total(self) -> Json:
        """Samples of one prompt count it once."""
        total: Json = {}
        for strand, usage in self._usages.items():
            counted = {
                k: v for k, v in usage.items() if not (strand % self.samples and k.startswith("prompt"))
            }
            _add_up(total, counted)
        counts = usage_of(total)
        return total | {
            "prompt_tokens": counts.prompt_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }

    def _add_scores(self, strand: int, piece: Json, choice: Json, prefill: Json) -> None:
        first = strand not in self._echoed
        scored = next(iter(objects(prefill.get("choices"))), {})
        for own, theirs in (piece, prefill), (choice, scored):
            if first and theirs.get("prompt_logprobs") is not None:
                own["prompt_logprobs"] = theirs["prompt_logprobs"]
        text, scores = _echo(scored) if first and self._echoes else ("", {})
        shift = self._echoed.setdefault(strand, len(text))
        if not self._echoes:
            return
        own_scores = {} if self._only_echoes else choice.get("logprobs") or {}
        if offsets := own_scores.get("text_offset"):
            own_scores["text_offset"] = [each + shift if each >= 0 else each for each in offsets]
        if first:
            choice["text"] = text + ("" if self._only_echoes else choice.get("text") or "")
            choice["logprobs"] = {name: scores[name] + (own_scores.get(name) or []) for name in SCORE_LISTS}


def _echo(choice: Json) -> tuple[str, dict[str, list[object]]]:
    """Prefill's text and logprobs, less the one token that it drew."""
    scores = choice.get("logprobs") or {}
    drawn = (scores.get("tokens") or [""])[-1]
    text = str(choice.get("text") or "").removesuffix(drawn)
    return text, {name: (scores.get(name) or [])[:-1] for name in SCORE_LISTS}


def _add_up(total: Json, counts: Json) -> None:
    for name, value in counts.items():
        if isinstance(value, dict):
            _add_up(total.setdefault(name, {}), value)
        elif isinstance(value, int):
            total[name] = total.get(name, 0) + value
