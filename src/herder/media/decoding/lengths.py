"""How long a file says that it is. FFmpeg reads most formats as far as they go, and reports nothing."""

import struct
from collections.abc import Callable

_UNSTATED_SIZE = 0x7F000000
"""A WAV or AIFF file that was written to a pipe claims more than this."""
_SLACK = 1024
"""Writers miscount their headers, padding and tags."""
_OGG_PAGE, _OGG_HEADER_BYTES = b"OggS\0", 27
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_XING_OFFSETS = (13, 21, 36)
"""In an MP3 file's first frame, by its version and channels."""
_XING_FRAMES, _XING_BYTES = 1, 2
_MOST_CAF_CHUNKS = 64
_FLV_SIZE = b"\0\x08filesize\0"
_GIF_EXTENSION, _GIF_FRAME = b"!", b","


def is_cut_off(data: bytes) -> bool:
    return any(data.startswith(start) and stated(data) > len(data) for start, stated in _STATED_LENGTHS)


def _riff(data: bytes) -> int:
    size = int.from_bytes(data[4:8], "little" if data.startswith(b"RIFF") else "big")
    return size - _SLACK if size < _UNSTATED_SIZE else 0


def _caf(data: bytes) -> int:
    end = 8
    for _ in range(_MOST_CAF_CHUNKS):
        kind, size = data[end : end + 4], int.from_bytes(data[end + 4 : end + 12], signed=True)
        if size < 0:
            break
        end += 12 + size
        if kind == b"data":
            return end
    return 0


def _ogg(data: bytes) -> int:
    """Where its last page ends. Recorders often leave out the mark that ends the stream."""
    table = data.rfind(_OGG_PAGE) + _OGG_HEADER_BYTES
    segments = int.from_bytes(data[table - 1 : table])
    return table + segments + sum(data[table : table + segments])


def _matroska(data: bytes) -> int:
    at = data.find(_MATROSKA_SEGMENT, 0, _SLACK) + len(_MATROSKA_SEGMENT)
    if not len(_MATROSKA_SEGMENT) <= at < len(data):
        return 0
    width = 9 - data[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width]) & unknown
    return 0 if size == unknown else at + width + size


def _mp3(data: bytes) -> int:
    """By the Xing header, which most encoders write. Some count the tag before it, and some do not."""
    frame = 0
    if data.startswith(b"ID3"):
        frame = 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False))
    for at in (frame + offset for offset in _XING_OFFSETS):
        fields = int.from_bytes(data[at + 4 : at + 8])
        if data.startswith((b"Xing", b"Info"), at) and fields & _XING_BYTES:
            size_at = at + (12 if fields & _XING_FRAMES else 8)
            return int.from_bytes(data[size_at : size_at + 4]) - _SLACK
    return 0


def _flv(data: bytes) -> float:
    field = data[: 4 * _SLACK].partition(_FLV_SIZE)[2][:8]
    return float(struct.unpack(">d", field)[0]) - _SLACK if len(field) == 8 else 0


def _gif(data: bytes) -> int:
    """Where its last block ends."""

    def palette(flags_at: int) -> int:
        flags = int.from_bytes(data[flags_at : flags_at + 1])
        return 6 << (flags & 7) if flags & 0x80 else 0

    end = 13 + palette(10)
    while (kind := data[end : end + 1]) in (_GIF_EXTENSION, _GIF_FRAME):
        end += 2 if kind == _GIF_EXTENSION else 11 + palette(end + 9)
        while end < len(data) and data[end]:
            end += 1 + data[end]
        end += 1
    return end


_STATED_LENGTHS: tuple[tuple[bytes | tuple[bytes, ...], Callable[[bytes], float]], ...] = (
    ((b"RIFF", b"FORM"), _riff),
    (b"caff", _caf),
    (b"FLV", _flv),
    (b"GIF8", _gif),
    (_OGG_PAGE, _ogg),
    (b"\x1a\x45\xdf\xa3", _matroska),
    ((b"ID3", b"\xff"), _mp3),
)
