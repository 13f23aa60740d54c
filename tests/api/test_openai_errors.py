import json

import pytest

from herder.api.openai_errors import MAX_MESSAGE_LENGTH, error_body, error_message
from herder.core.errors import NotFound, Unavailable


def test_the_error_shape():
    error = NotFound('No "m\udcff".', code="model_not_found", param="model")
    fields = {
        "type": "invalid_request_error",
        "code": "model_not_found",
        "message": 'No "m?".',
        "param": "model",
    }
    assert json.loads(error_body(error)) == {"error": fields}
    assert json.loads(error_body(Unavailable("Later.")))["error"]["type"] == "server_error"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"error":{"message":"a","type":"t"}}', "a"),
        (b'{"type":"error","error":{"type":"t","message":"a"}}', "a"),
        (b'{"object":"error","message":"a"}', "a"),
        (b'{"error":"a"}', "a"),
        (b'[{"error":{"message":"a"}}]', "a"),
        (b'{"detail":"a"}', "a"),
        (b'{"detail":[{"loc":["body","n"],"msg":"a"},{"msg":"b"}]}', "body.n: a; b"),
        (b'{"status":7}', '{"status":7}'),
        (b"<html><head><title>502 Bad Gateway</title></head></html>", "502 Bad Gateway"),
        (b"overloaded \xff\r\n", "overloaded \ufffd"),
        (b"", ""),
        pytest.param(b"[" * 100_000, "[" * MAX_MESSAGE_LENGTH, id="long"),
    ],
)
def test_the_message_of_an_upstreams_error(body, message):
    assert error_message(body) == message
