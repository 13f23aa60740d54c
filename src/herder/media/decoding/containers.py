"""Opens a clip or a sound, with demuxers that read nothing but the bytes given."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer

from herder.media.decoding.lengths import is_cut_off
from herder.media.errors import BadMedia

DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,gif,wav,mp3,aac,flac,aiff,caf,amr"
"""No playlist, manifest or script, which would name other files or URLs."""
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi", "flac")
"""The others' durations are estimates."""
_LENGTH_SLACK_SECS = 0.5


@contextmanager
def opened(data: bytes, what: str, max_pixels: int) -> Iterator[InputContainer]:
    if is_cut_off(data):
        raise BadMedia("the file is cut off")
    limits = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none", "max_pixels": str(max_pixels)}
    try:
        container = av.open(io.BytesIO(data), "r", options=limits, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise BadMedia(f"the file is cut off, or is not {what} in a format that is read here") from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise BadMedia(f"the file is damaged or cut off ({error.strerror})") from None


def packets(container: InputContainer, stream: Any, max_secs: float) -> Iterator[Any]:
    """The stream's packets. After the last, it raises if the file ends sooner than its header says."""
    stated = (container.duration or 0) / av.time_base
    kind = container.format.name.partition(",")[0]
    if kind in _STATE_THEIR_LENGTH:
        check_duration(stated, max_secs)
    end = 0.0
    for packet in container.demux():
        if not packet.size:
            continue
        if packet.is_corrupt and kind in ("mov", "flv"):
            raise BadMedia("the file is cut off")
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            yield packet
    if kind in _STATE_THEIR_LENGTH and stated > end + _LENGTH_SLACK_SECS:
        raise BadMedia(f"the file is cut off, after {end:.1f} of {stated:.1f} s")


def check_duration(seconds: float, max_secs: float) -> None:
    if seconds > max_secs:
        raise BadMedia(f"it is longer than {max_secs:g} s (--mm-max-duration-secs)")
