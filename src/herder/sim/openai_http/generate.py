"""SGLang's `/generate`."""

from collections.abc import Sequence
from typing import Any

from herder.sim.answer import Answer, Step, logprob_of, top_logprobs
from herder.sim.openai_http.shapes import Json, Shape, limits_of, prompts_of
from herder.sim.script import SimCall


class Generate(Shape):
    """Each streamed event holds the whole text so far."""

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        prompt = self.body.get("input_ids") or self.body["text"]
        self.prompts = prompts_of(prompt, call.tokenizer)
        fields = dict(self.body.get("sampling_params") or {})
        self.limits = limits_of(
            fields,
            fields.get("max_new_tokens", 128),
            fields.get("min_new_tokens"),
            fields.get("sampling_seed"),
        )
        self._batch = self.limits.n > 1 or not (isinstance(prompt, str) or isinstance(prompt[0], int))
        self._so_far: dict[int, Answer] = {}

    def events(self, choice: int, position: int, step: Step, finished: Answer | None) -> list[Json]:
        so_far = self._so_far.setdefault(choice, Answer([], ""))
        so_far.steps.append(step)
        result = self._result(choice, finished or so_far)
        return [result | {"index": choice} if self._batch else result]

    def whole(self, answers: Sequence[Answer]) -> Any:
        results = [self._result(choice, each) for choice, each in enumerate(answers)]
        return results if self._batch else results[0]

    def _result(self, choice: int, answer: Answer) -> Json:
        ids = answer.ids
        reason: Json | None = None
        if answer.finish_reason == "length":
            reason = {"type": "length", "length": len(ids)}
        elif answer.finish_reason:
            reason = {"type": answer.finish_reason, "matched": answer.matched_stop or self.call.tokenizer.eos}
        meta: Json = {
            "id": self.id,
            "finish_reason": reason,
            "prompt_tokens": len(self.prompts[choice // self.limits.n]),
            "completion_tokens": len(ids),
            "cached_tokens": self.call.cached_tokens // len(self.prompts),
        }
        if self.body.get("return_logprob"):
            meta |= self._scores("output", ids)
            if self.body.get("logprob_start_len") == 0 and not self.call.received:
                scores = self._scores("input", self.prompts[choice // self.limits.n])
                scores["input_token_logprobs"][0][0] = None
                for table in scores.get("input_top_logprobs", [])[:1]:
                    table.clear()
                meta |= scores
        return {"text": answer.text, "output_ids": ids, "meta_info": meta}

    def _scores(self, side: str, ids: Sequence[int]) -> Json:
        scores: Json = {f"{side}_token_logprobs": [[logprob_of(id), id, None] for id in ids]}
        if top := self.body.get("top_logprobs_num"):
            tables = (top_logprobs(id, top, self.call.tokenizer.vocab_size) for id in ids)
            scores[f"{side}_top_logprobs"] = [[[value, id, None] for id, value in table] for table in tables]
        return scores
