import json
from array import array

import pytest
from openai.types import CreateEmbeddingResponse

from herder.api.embeddings import EmbeddingsDialect
from herder.core.events import Usage
from tests.api.harness import Recording, refusal

VECTORS = [[0.5, -1.0], [0.25, 2.0]]


def parse(**fields):
    return EmbeddingsDialect().parse(json.dumps({"model": "m", "input": ["a", "b"], **fields}).encode())


def test_floats():
    body = parse().reply([array("f", vector) for vector in VECTORS], Usage(3))
    reply = CreateEmbeddingResponse.model_validate_json(body, strict=True)
    assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(VECTORS))
    assert (reply.model, reply.usage.total_tokens) == ("m", 3)
    assert EmbeddingsDialect().read_usage(body) == Usage(3)


def test_base64_is_what_the_sdk_decodes_by_default():
    output = Recording()
    output.send(parse(encoding_format="base64").reply(VECTORS, Usage(3)))
    assert isinstance(output.json["data"][0]["embedding"], str)
    assert [
        item.embedding for item in output.client().embeddings.create(model="m", input="a").data
    ] == VECTORS


@pytest.mark.parametrize(("given", "prompts"), [("a", ["a"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])])
def test_inputs(given, prompts):
    assert parse(input=given).request.prompts == prompts


@pytest.mark.parametrize(
    "fields",
    [{"dimensions": 64}, {"encoding_format": "bytes"}, {"use_activation": False}, {"input": [{"text": "a"}]}],
)
def test_what_only_an_http_worker_can_honour_is_named(fields):
    assert parse(**fields).request.relay_only == tuple(fields)


@pytest.mark.parametrize(
    "fields", [{"input": None}, {"input": ""}, {"input": []}, {"dimensions": 0}, {"encoding_format": "hex"}]
)
def test_refusals(fields):
    assert (refusal(parse, **fields).param,) == tuple(fields)
