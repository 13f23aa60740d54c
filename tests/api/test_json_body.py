import msgspec
import pytest

from herder.api.json_body import decode_reply


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (rb"cut \ud83d", "cut \ufffd"),
        (rb"\uDE00 and \ud83d\ude00", "\ufffd and \U0001f600"),
        (rb"\ud83d\ud83d\ude00", "\ufffd\U0001f600"),
        (rb"\\ud83d \ud83d", "\\ud83d \ufffd"),
    ],
)
def test_a_workers_reply_never_holds_half_a_surrogate_pair(written, text):
    assert decode_reply(b'{"%b": "%b"}' % (written, written), msgspec.json.Decoder()) == {text: text}
