import codecs

from herder.api.patch import patch_body
from tests.api.harness import refusal


def test_other_values_keep_their_bytes_and_place():
    # Field case 14
    others = b'"return_token_ids":true,"future_knob":{"z": 1.50, "a": [1e400, "\\u00e9"], "model": "x"}'
    patched = patch_body(b'{"model":"alias",%b}' % others, {"model": "réal", "rank": 1})
    assert patched == '{"model":"réal",%b,"rank":1}'.encode() % others


def test_a_key_is_replaced_however_it_is_written():
    assert (
        patch_body(codecs.BOM_UTF8 + b'{"model":"a", "\\u006dodel" : "b"}\r\n', {"model": "c"})
        == b'{"model":"c"}'
    )


def test_a_broken_body_is_refused():
    assert refusal(patch_body, b"[1", {}).code == "invalid_json"
