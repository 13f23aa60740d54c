"""`/generate`."""

from herder.api.json_body import token_count
from herder.api.split.base import Fields, Json, Prefilled, SplitBody, decoded, is_batch, sample_seed
from herder.core.events import Usage

PROMPT_SCORES = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")


class GenerateSplit(SplitBody):
    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        prompt = self._value("input_ids") or self._value("text")
        self._batch = is_batch(prompt)
        requests: list[Fields] = self._unbatched(len(prompt)) if self._batch else [dict(self._fields)]
        self.samples = int(_sampling(requests[0]).get("n") or 1)
        self.strands = [self._sample(each, number) for each in requests for number in range(self.samples)]
        self._name_strands()

    def _unbatched(self, count: int) -> list[Fields]:
        """In a batch, any field may be a list with a value for each prompt."""
        requests: list[Fields] = [{} for _ in range(count)]
        for name, raw in self._fields.items():
            values = decoded(raw)
            listed = isinstance(values, list) and len(values) == count
            if listed and name == "token_ids_logprob":
                listed = not isinstance(values[0], int)
            for number, request in enumerate(requests):
                request[name] = values[number] if listed else raw
        return requests

    def _sample(self, request: Fields, number: int) -> Fields:
        if self.samples == 1:
            return request
        sampling = _sampling(request) | {"n": 1}
        if sampling.get("sampling_seed") is not None:
            sampling["sampling_seed"] = sample_seed(int(sampling["sampling_seed"]), number)
        named = {"rid": f"{request['rid']}_{number}"} if isinstance(request.get("rid"), str) else {}
        return request | {"sampling_params": sampling} | named

    @property
    def merges(self) -> bool:
        return self._batch or self.samples > 1

    @property
    def scores_prompt(self) -> bool:
        return bool(self._value("return_logprob")) and self._value("logprob_start_len") not in (None, -1)

    def for_prefill(self, strand: int, one_token: bool) -> Fields:
        fields = self.strands[strand] | {"stream": False}
        limit = {"max_new_tokens": 1, "min_new_tokens": 0}
        return fields | {"sampling_params": _sampling(fields) | limit} if one_token else fields

    def for_decode(self, strand: int) -> Fields:
        return self.strands[strand]

    def usage(self, reply: Json) -> Usage | None:
        if not isinstance(meta := reply.get("meta_info"), dict):
            return None
        return Usage(token_count(meta.get("prompt_tokens")), 0, token_count(meta.get("cached_tokens")))

    def cached_tokens(self, reply: Json) -> int | None:
        usage = self.usage(reply)
        return usage.cached_tokens if usage else None

    def amend(self, strand: int, piece: Json, prefilled: Prefilled) -> bool:
        if not (usage := self.usage(piece)):
            return True
        meta, theirs = piece["meta_info"], prefilled.reply["meta_info"] if prefilled.usage else {}
        meta["cached_tokens"] = min(token_count(theirs.get("cached_tokens")), usage.prompt_tokens)
        for name in PROMPT_SCORES:
            if theirs.get(name):
                meta[name] = theirs[name] + (meta.get(name) or [])
        if self.merges and self.streams:
            piece["index"] = strand
        return True

    def join(self, replies: list[Json]) -> object:
        return replies if self.merges else replies[0]


def _sampling(fields: Fields) -> Json:
    return sampling if isinstance(sampling := decoded(fields.get("sampling_params")), dict) else {}
