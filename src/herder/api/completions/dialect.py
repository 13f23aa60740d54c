"""Reads a request to `/v1/completions`."""

from herder.api import parameters
from herder.api.completions.reply import CompletionsExchange
from herder.api.constraints import read_constraint
from herder.api.fields import Fields
from herder.api.openai_relay import OpenAIDialect
from herder.api.openai_reply import Extras
from herder.api.prompts import as_prompts, check_choices
from herder.api.sampling import read_alternatives, read_decoding, read_n, read_sampling
from herder.core.request import Request, Templating

DEFAULT_MAX_TOKENS = 16
RELAY_ONLY = {**parameters.RELAY_ONLY, "prompt_embeds": None, "suffix": None}


class CompletionsDialect(OpenAIDialect[CompletionsExchange]):
    name = "completions"
    path = "/v1/completions"
    id_prefix = "cmpl-"

    def parse(self, body: bytes) -> CompletionsExchange:
        fields = Fields.of_body(body)
        prompt = fields.take("prompt")
        if not prompt and fields.values.get("prompt_embeds"):
            prompts = []
        elif prompt is None:
            raise fields.missing("prompt")
        else:
            prompts = as_prompts("prompt", prompt)
        n = read_n(fields)
        check_choices("n", len(prompts), n)
        stream = fields.flag("stream")
        echo = fields.flag("echo")
        extras = Extras.read(fields, stream)
        sampling = read_sampling(fields, fields.integer("max_tokens", 0, default=DEFAULT_MAX_TOKENS), n)
        sampling.logprobs = read_alternatives(fields, "logprobs")
        sampling.prompt_logprobs = extras.prompt_logprobs
        if echo and sampling.logprobs is not None:
            sampling.prompt_logprobs = max(sampling.logprobs, extras.prompt_logprobs or 0)
        request = Request(
            model=fields.model(),
            prompts=prompts,
            n=n,
            stream=stream,
            constraint=read_constraint(fields),
            sampling=sampling,
            decoding=read_decoding(fields, extras.needs_ids),
            templating=Templating(add_special_tokens=fields.optional("add_special_tokens", bool)),
        )
        fields.close(parameters.HINTS, RELAY_ONLY)
        return CompletionsExchange(fields.leftovers.noted_in(request), extras, echo)
