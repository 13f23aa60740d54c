"""Checks on a server's URL and headers. Their messages repeat neither, since both may hold secrets."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

MAX_URL_LENGTH = 8192
MAX_HEADERS = 64
_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]{1,256}")
_VALUE = re.compile(r"[ -~\t]{0,16384}")
_FRAMING = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade"})


def clean_url(url: str) -> str:
    """Raises `ValueError`."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or len(url) > MAX_URL_LENGTH:
        raise ValueError("expected an http:// or https:// URL")
    return parts._replace(fragment="").geturl()


def same_server(one: str, other: str) -> bool:
    def essence(url: str) -> tuple[object, ...]:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return parts.scheme, parts.hostname, port, parts.path.rstrip("/"), parts.query

    return essence(one) == essence(other)


def clean_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Raises `ValueError`."""
    if len(headers) > MAX_HEADERS:
        raise ValueError(f"expected at most {MAX_HEADERS} headers")
    cleaned = {name.strip().lower(): value.strip() for name, value in headers.items()}
    for name, value in cleaned.items():
        if not _NAME.fullmatch(name):
            raise ValueError("a header's name is not valid in HTTP")
        if name in _FRAMING:
            raise ValueError(f"the header {name} cannot be set")
        if not _VALUE.fullmatch(value):
            raise ValueError(f"the header {name} must be one line of ASCII text, of at most 16 KiB")
    return cleaned
