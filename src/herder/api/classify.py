"""Classification, in the shape that the engines share. It is only relayed."""

from msgspec import Struct

from herder.api.embeddings import read_inputs
from herder.api.fields import Fields
from herder.api.openai_relay import OpenAIDialect
from herder.core.request import Request


class ClassifyExchange(Struct):
    request: Request


class ClassifyDialect(OpenAIDialect[ClassifyExchange]):
    name = "classify"
    path = "/v1/classify"
    id_prefix = "classify-"
    depends_on_model = True

    def parse(self, body: bytes) -> ClassifyExchange:
        fields = Fields.of_body(body)
        return ClassifyExchange(Request(model=fields.model(), prompts=read_inputs(fields)))
