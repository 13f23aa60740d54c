import json
from array import array

import pytest

from herder.api.tokenize import parse_detokenize, parse_tokenize
from tests.api.harness import refusal


class Bytes:
    """One token for each byte, and 256 to begin a text."""

    vocab_size = 257

    def encode(self, text, add_special_tokens):
        return array("I", [256] * add_special_tokens + list(text.encode()))

    def decode(self, ids, skip_special_tokens):
        start = b"" if skip_special_tokens else b"<s>"
        return b"".join(start if token == 256 else bytes([token]) for token in ids).decode()


def reply(parse, **fields):
    return json.loads(parse(json.dumps(fields).encode()).reply(Bytes()))


def test_tokenize():
    assert reply(parse_tokenize, prompt="é") == {"tokens": [195, 169], "count": 2, "char_count": 1}
    assert reply(parse_tokenize, prompt=["a", ""]) == {
        "tokens": [[97], []],
        "count": [1, 0],
        "char_count": [1, 0],
    }
    assert reply(parse_tokenize, prompt=[]) == {"tokens": [], "count": [], "char_count": []}
    assert reply(parse_tokenize, prompt="a", add_special_tokens=True)["tokens"] == [256, 97]


def test_detokenize():
    assert reply(parse_detokenize, tokens=[256, 97]) == {"text": "a"}
    assert reply(parse_detokenize, tokens=[]) == {"text": ""}
    assert reply(parse_detokenize, tokens=[[256, 97], []], skip_special_tokens=False) == {
        "text": ["<s>a", ""]
    }


def test_the_model_is_optional():
    assert parse_tokenize(b'{"prompt":"a"}').model is None
    assert parse_detokenize(b'{"model":"m","tokens":[]}').model == "m"


@pytest.mark.parametrize(
    ("parse", "fields", "param"),
    [
        (parse_tokenize, {}, "prompt"),
        (parse_tokenize, {"prompt": [1]}, "prompt"),
        (parse_detokenize, {"tokens": "a"}, "tokens"),
        (parse_detokenize, {"tokens": [[1], 2]}, "tokens[1]"),
        (parse_detokenize, {"tokens": [-1]}, "tokens[0]"),
        (parse_detokenize, {"tokens": [257]}, "tokens"),
    ],
)
def test_refusals(parse, fields, param):
    assert refusal(reply, parse, **fields).param == param
