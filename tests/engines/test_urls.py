import pytest

from herder.core.errors import InvalidRequest
from herder.engines.urls import parse_worker_url


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" HTTP://Gpu_1.Example:8000/v1/\r\n", "http://gpu_1.example:8000"),
        ("https://host:443/tenant/a/", "https://host/tenant/a"),
        ("https://host/v2/abc/openai/v1/", "https://host/v2/abc/openai/v1"),
        ("grpc://[::1]:50051/", "grpc://[::1]:50051"),
        ("localhost:8000", "localhost:8000"),
    ],
)
def test_spellings(typed, meant):
    assert str(parse_worker_url(typed)) == meant


@pytest.mark.parametrize(
    "url",
    [
        "",
        "host",
        "http://",
        "http:/host:1",
        "ws://h:1",
        "h:99999",
        "h:0",
        "h:x",
        "grpc://h:1/a",
        "http://a b",
        "ipc://relative/path",
        "http://h?a",
        "http://a..b",
        "http://[::1",
    ],
)
def test_a_malformed_url_is_named(url):
    with pytest.raises(InvalidRequest) as failure:
        parse_worker_url(url)

    assert repr(url) in failure.value.message


def test_a_password_is_not_repeated():
    with pytest.raises(InvalidRequest, match=r"user:\*\*\*@host.*credentials"):
        parse_worker_url("http://user:hunter2@host:1")
