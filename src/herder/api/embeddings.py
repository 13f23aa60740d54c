"""OpenAI's Embeddings API."""

import base64
import struct
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from herder.api import parameters
from herder.api.fields import Fields, invalid
from herder.api.limits import MAX_INPUTS
from herder.api.openai_relay import OpenAIDialect
from herder.api.prompts import as_prompts
from herder.core.events import Usage
from herder.core.request import Request, Templating

RELAY_ONLY = {
    **parameters.RELAY_ONLY,
    "embed_dtype": "float32",
    "endianness": "native",
    "messages": None,
    "normalize": True,
    "padding": "do_not_pad",
    "use_activation": True,
}


class EmbeddingsExchange(Struct):
    request: Request
    as_base64: bool

    def reply(self, vectors: Sequence[Sequence[float]], usage: Usage) -> bytes:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(vectors)
        ]
        tokens = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
        return msgspec.json.encode(
            {"object": "list", "data": data, "model": self.request.model, "usage": tokens}
        )

    def _encoded(self, vector: Sequence[float]) -> str | list[float]:
        if self.as_base64:
            return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return list(map(float, vector))


class EmbeddingsDialect(OpenAIDialect[EmbeddingsExchange]):
    name = "embeddings"
    path = "/v1/embeddings"
    id_prefix = "embd-"

    def parse(self, body: bytes) -> EmbeddingsExchange:
        fields = Fields.of_body(body)
        encoding = fields.word("encoding_format", ("float", "base64", "bytes", "bytes_only"))
        if encoding in ("bytes", "bytes_only"):
            fields.relay_only("encoding_format")
        # Only the worker knows whether its model was trained to have its vectors cut short.
        if fields.integer("dimensions", 1):
            fields.relay_only("dimensions")
        request = Request(
            model=fields.model(),
            prompts=read_inputs(fields),
            templating=Templating(add_special_tokens=fields.optional("add_special_tokens", bool)),
        )
        fields.close(parameters.HINTS, RELAY_ONLY)
        return EmbeddingsExchange(fields.leftovers.noted_in(request), encoding == "base64")


def read_inputs(fields: Fields) -> list[str | list[int]]:
    given = fields.take("input")
    if given is None:
        if fields.values.get("messages"):
            return []
        raise fields.missing("input")
    if type(given) is list and given and type(given[0]) is dict:  # SGLang's texts with images.
        fields.relay_only("input")
        return []
    if given == "":
        raise invalid("input", "expected some text, but got an empty string")
    return as_prompts("input", given, MAX_INPUTS)
