"""`data:` URLs as people paste them. The MIME type is ignored, since the bytes say what they are."""

import base64
import binascii
import re
from urllib.parse import unquote_to_bytes

from herder.media.errors import BadMedia, too_large

_LONGEST_HEAD = 1024
_REPEATED_HEAD = re.compile(r"data:[^,]{0,256};base64,")
_CHUNK = 256 * 1024
"""Decoding holds the GIL, so it goes in pieces of under a millisecond."""
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_SPACE = b" \t\r\n\v\f"
_SIGNATURES = (
    (0, b"\xff\xd8", "image/jpeg"),
    (0, b"\x89PNG", "image/png"),
    (0, b"GIF8", "image/gif"),
    (8, b"WEBP", "image/webp"),
    (8, b"WAVE", "audio/wav"),
    (0, b"\x1aE\xdf\xa3", "video/webm"),
)
_USUAL_TYPES = {"image": "image/png", "video": "video/mp4", "audio": "audio/mpeg"}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, modality: str, limit: int) -> bytes:
    comma = url.find(",", 0, _LONGEST_HEAD)
    if comma < 0:
        raise BadMedia("its data URL has no comma before the data")
    # A whole data URL is often pasted where only its data was asked for.
    if repeated := _REPEATED_HEAD.match(url, comma + 1):
        return _read(url, repeated.end(), True, modality, limit)
    in_base64 = "base64" in (word.strip() for word in url[5:comma].lower().split(";"))
    return _read(url, comma + 1, in_base64, modality, limit)


def _read(url: str, start: int, in_base64: bool, modality: str, limit: int) -> bytes:
    pieces, size, rest = [], 0, b""
    while start < len(url):
        end = start + _CHUNK
        if end < len(url) and (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        piece = unquote_to_bytes(url[start:end].encode(errors="replace"))
        if in_base64:
            letters = rest + piece.translate(_STANDARD_ALPHABET, _SPACE).rstrip(b"=")
            whole = len(letters) & ~3
            piece, rest = _decode(letters[:whole]), letters[whole:]
        if (size := size + len(piece)) > limit:
            raise too_large(limit, modality)
        pieces.append(piece)
        start = end
    pieces.append(_decode(rest + b"=" * (-len(rest) % 4)))
    if size + len(pieces[-1]) > limit:
        raise too_large(limit, modality)
    return b"".join(pieces)


def as_data_url(data: bytes, modality: str) -> str:
    """In the strict form that any reader takes."""
    known = (name for at, start, name in _SIGNATURES if data.startswith(start, at) and modality in name)
    step = _CHUNK // 4 * 3
    pieces = (base64.b64encode(data[at : at + step]).decode() for at in range(0, len(data), step))
    return "".join([f"data:{next(known, _USUAL_TYPES[modality])};base64,", *pieces])


def _decode(letters: bytes) -> bytes:
    try:
        return binascii.a2b_base64(letters, strict_mode=True)
    except binascii.Error:
        raise BadMedia("its data is not valid base64") from None
