import base64
import random
from urllib.parse import quote, quote_from_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.media.data_urls import as_data_url, is_data_url, read_data_url
from herder.media.errors import BadMedia
from tests.media.samples import png

HEAD = "data:image/png;base64,"
SPELLINGS = {
    "plain": lambda data: HEAD + base64.b64encode(data).decode(),
    "lines": lambda data: HEAD + base64.encodebytes(data).decode().replace("\n", "\r\n  "),
    "unpadded": lambda data: HEAD + base64.b64encode(data).decode().rstrip("="),
    "URL-safe": lambda data: HEAD + base64.urlsafe_b64encode(data).decode(),
    "escaped": lambda data: HEAD + quote(base64.b64encode(data).decode(), safe=""),
    "odd head": lambda data: "DATA:text/plain; charset=utf-8; Base64, " + base64.b64encode(data).decode(),
    "two heads": lambda data: HEAD + HEAD + base64.b64encode(data).decode(),
    "no base64": lambda data: "data:," + quote_from_bytes(data),
}


@given(st.binary(max_size=200), st.sampled_from(list(SPELLINGS)))
def test_every_spelling_gives_the_same_bytes(data, spelling):
    url = SPELLINGS[spelling](data)
    assert is_data_url(url)
    assert read_data_url(url, "image", len(data)) == data


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_long_url_is_read_in_pieces(spelling):
    data = random.Random(0).randbytes(500_001)
    assert read_data_url(SPELLINGS[spelling](data), "image", len(data)) == data
    with pytest.raises(BadMedia, match="500,000 bytes"):
        read_data_url(SPELLINGS[spelling](data), "image", len(data) - 1)


@pytest.mark.parametrize(
    "url", ["data:image/png;base64", *(HEAD + end for end in ("A", "AA*A", "é", "b'AAAA'"))]
)
def test_what_is_not_base64_is_refused(url):
    with pytest.raises(BadMedia):
        read_data_url(url, "image", 100)


def test_a_worker_gets_the_strict_form():
    data = png() + bytes(400_000)
    assert as_data_url(data, "image") == SPELLINGS["plain"](data)
