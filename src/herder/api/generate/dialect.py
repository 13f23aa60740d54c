"""Reads a request to `/generate`."""

from herder.api import parameters
from herder.api.base import Dialect, StreamWatch
from herder.api.constraints import read_constraint
from herder.api.fields import Fields, wrong_type
from herder.api.generate.relay import GenerateWatch, read_usage
from herder.api.generate.reply import GenerateExchange
from herder.api.limits import MAX_FLOAT32, MAX_TOP_LOGPROBS
from herder.api.openai_errors import error_body
from herder.api.prompts import as_prompts, check_choices, is_batch
from herder.api.sampling import read_decoding, read_n, read_sampling
from herder.core.errors import HerderError
from herder.core.events import Usage
from herder.core.request import Request

DEFAULT_MAX_TOKENS = 128
RELAY_ONLY = {
    **parameters.RELAY_ONLY,
    "audio_data": None,
    "background": False,
    "image_data": None,
    "input_embeds": None,
    "modalities": None,
    "return_bytes": False,
    "return_entropy": False,
    "token_ids_logprob": None,
    "video_data": None,
}
_PER_PROMPT = ("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num")


class GenerateDialect(Dialect[GenerateExchange]):
    name = "generate"
    path = "/generate"
    id_prefix = "gnt-"

    def parse(self, body: bytes) -> GenerateExchange:
        fields = Fields.of_body(body)
        prompts, batch = _read_prompts(fields)
        _collapse_per_prompt_lists(fields)
        params = fields.child("sampling_params") or Fields({}, "sampling_params.", fields.leftovers)
        n = read_n(params)
        check_choices(params.param("n"), len(prompts), n)
        max_tokens = params.integer("max_new_tokens", 0, default=DEFAULT_MAX_TOKENS)
        sampling = read_sampling(
            params, max_tokens, n, min_tokens_key="min_new_tokens", max_temperature=MAX_FLOAT32
        )
        alternatives = fields.integer("top_logprobs_num", 0, MAX_TOP_LOGPROBS, default=0)
        logprob_start = fields.integer("logprob_start_len", -1, default=-1)
        if fields.flag("return_logprob"):
            sampling.logprobs = alternatives
            sampling.prompt_logprobs = alternatives if logprob_start >= 0 else None
        request = Request(
            model=fields.model(),
            prompts=prompts,
            n=n,
            stream=fields.flag("stream"),
            constraint=read_constraint(params),
            sampling=sampling,
            decoding=read_decoding(params, token_ids=True),
        )
        text_in_logprobs = fields.flag("return_text_in_logprobs")
        params.close(parameters.HINTS, parameters.RELAY_ONLY)
        fields.close(parameters.HINTS, RELAY_ONLY)
        return GenerateExchange(fields.leftovers.noted_in(request), batch, logprob_start, text_in_logprobs)

    def error_body(self, error: HerderError) -> bytes:
        return error_body(error)

    def watch(self, request: Request) -> StreamWatch:
        return GenerateWatch(request.choices, request.n)

    def read_usage(self, body: bytes, n: int = 1) -> Usage:
        return read_usage(body, n)


def _read_prompts(fields: Fields) -> tuple[list[str | list[int]], bool]:
    """The prompts, and whether they came as a batch. Ids win over text, as they do in SGLang."""
    text, ids = fields.take("text"), fields.take("input_ids")
    if text is None and ids is None:
        if fields.values.get("input_embeds"):
            return [], False
        raise fields.missing("text")
    key, given, kind = ("text", text, str) if ids is None else ("input_ids", ids, list)
    prompts = as_prompts(key, given)
    for prompt in prompts:
        if type(prompt) is not kind:
            raise wrong_type(key, "text" if kind is str else "token ids", prompt)
    return prompts, is_batch(given)


def _collapse_per_prompt_lists(fields: Fields) -> None:
    """A batch may give each prompt its own settings, but a `Request` holds one set."""
    for key in _PER_PROMPT:
        values = fields.values.get(key)
        if type(values) is list and values:
            if any(value != values[0] for value in values):
                fields.relay_only(key)
            fields.values[key] = values[0]
