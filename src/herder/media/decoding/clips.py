"""A clip's frames by presentation time. Headers count hidden frames and assume a steady rate."""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import av
from PIL import Image

from herder.media.decoding.containers import check_duration, opened, packets
from herder.media.decoding.images import Colour, check_pixels, on_background
from herder.media.errors import BadMedia
from herder.media.families.base import Clip
from herder.settings.media import MediaSettings

MAX_PACKETS = 2_000_000
_USUAL_FRAME_SECS = 1 / 25
_ATTACHED_PICTURE = 0x400
# By the signs of the display matrix's upper left four cells.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class _Packet(NamedTuple):
    stamp: int
    place: int
    """In the order of decoding."""
    duration: int


class ClipReader:
    """Reads the packets once to learn the times, then decodes only what the chosen frames depend on."""

    def __init__(self, data: bytes, limits: MediaSettings) -> None:
        self._data = data
        self._limits = limits
        self._shown: list[_Packet] = []
        self._keys: list[_Packet] = []
        with opened(data, "a video", limits.mm_max_pixels) as container:
            stream = _video_of(container)
            check_pixels(stream.codec_context.width, stream.codec_context.height, limits.mm_max_pixels)
            self._stamped = container.format.name != "avi"
            """Whether a decoded frame can be told by its stamp. If not, frames are counted."""
            self._list_packets(container, stream)
            tick, aspect = float(stream.time_base), float(stream.sample_aspect_ratio or 1)
        if not self._shown:
            raise BadMedia("the clip has no frames")
        times = [(each.stamp - self._shown[0].stamp) * tick for each in self._shown]
        usual = times[-1] / (len(times) - 1) if times[-1] else _USUAL_FRAME_SECS
        duration = times[-1] + (self._shown[-1].duration * tick or usual)
        check_duration(duration, limits.mm_max_duration_secs)
        first, *_ = self._decode([0])
        self._turn = _turn_of(first)
        width, height = max(round(first.width * aspect), 1), first.height
        check_pixels(width, height, limits.mm_max_pixels)
        if any(signs[1] and turn == self._turn for signs, turn in _UPRIGHT.items()):
            width, height = height, width
        self.clip = Clip(width=width, height=height, duration=duration, times=times)

    def frames(self, indices: Sequence[int], background: Colour) -> Iterator[Image.Image]:
        """`indices` ascend, and point into `clip.times`."""
        for frame in self._decode(indices):
            image = _as_rgb(frame, background)
            yield image if self._turn is None else image.transpose(self._turn)

    def _list_packets(self, container: Any, stream: Any) -> None:
        stamp = 0
        for place, packet in enumerate(packets(container, stream, self._limits.mm_max_duration_secs)):
            if place >= MAX_PACKETS:
                raise BadMedia(f"the clip has over {MAX_PACKETS:,} frames")
            self._stamped &= packet.pts is not None
            stamp = next(each for each in (packet.pts, packet.dts, stamp) if each is not None)
            entry = _Packet(stamp, place, packet.duration or 0)
            if packet.is_keyframe:
                self._keys.append(entry)
            # What comes before the first keyframe cannot be decoded, and a trimmed file marks what it hides.
            if self._keys and stamp >= self._keys[0].stamp and not packet.is_discard:
                self._shown.append(entry)
        self._shown.sort()
        self._stamped &= len({each.stamp for each in self._shown}) == len(self._shown)
        self._stamped &= self._keys == sorted(self._keys) and container.format.name != "gif"

    def _decode(self, indices: Sequence[int]) -> Iterator[Any]:
        done = 0
        with opened(self._data, "a video", self._limits.mm_max_pixels) as container:
            stream = _video_of(container)
            stream.codec_context.options = {"max_pixels": str(self._limits.mm_max_pixels)}
            stream.thread_type = "AUTO"
            for count, frame in enumerate(_frames_of(container, stream, self._runs(indices))):
                while (
                    (frame.pts or 0) >= self._shown[indices[done]].stamp
                    if self._stamped
                    else count >= indices[done]
                ):
                    yield frame
                    if (done := done + 1) == len(indices):
                        return
        raise BadMedia("the file is damaged or cut off: some of its frames cannot be decoded")

    def _runs(self, indices: Sequence[int]) -> list[range]:
        """The packets to decode: from a keyframe to the last chosen frame that builds on it."""
        if not self._stamped:
            return [range(self._keys[0].place, MAX_PACKETS)]
        runs: list[range] = []
        for wanted in (self._shown[index] for index in indices):
            start = self._keys[bisect_right(self._keys, wanted.stamp, key=lambda key: key.stamp) - 1].place
            if runs and start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, wanted.place + 1))
            else:
                runs.append(range(start, wanted.place + 1))
        return runs


def _frames_of(container: Any, stream: Any, runs: list[range]) -> Iterator[Any]:
    numbered = enumerate(packet for packet in container.demux(stream) if packet.size)
    for run in runs:
        for place, packet in numbered:
            if place >= run.start:
                yield from stream.decode(packet)
            if place + 1 >= run.stop:
                break
        yield from stream.decode(None)
        stream.codec_context.flush_buffers()


def _as_rgb(frame: Any, background: Colour) -> Image.Image:
    try:
        if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
            return on_background(Image.fromarray(frame.to_ndarray(format="rgba")), background)
        return Image.fromarray(frame.to_ndarray(format="rgb24"))
    except av.FFmpegError:
        raise BadMedia("its colour space cannot be converted to RGB") from None


def _video_of(container: Any) -> Any:
    for stream in container.streams.video:
        if stream.codec_context is not None and not int(stream.disposition) & _ATTACHED_PICTURE:
            return stream
    raise BadMedia("the file has no video that can be decoded")


def _turn_of(frame: Any) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    largest = max(map(abs, (a, b, c, d))) or 1
    return _UPRIGHT.get((round(a / largest), round(b / largest), round(c / largest), round(d / largest)))
