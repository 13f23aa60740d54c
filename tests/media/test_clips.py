import io

import av
import pytest
from PIL import Image

from herder.media.decoding.clips import ClipReader
from herder.media.errors import BadMedia
from herder.settings.media import MediaSettings
from tests.media.samples import BLUE, WHITE, clip, number_of, numbered, png, saved, tone, trimmed

THREE_SECONDS = range(0, 3000, 100)


def read(data, **limits):
    return ClipReader(data, MediaSettings(**limits))


def numbers(reader, indices):
    return [number_of(frame) for frame in reader.frames(indices, WHITE)]


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "mpeg4"),
        ("matroska", "libx264"),
        ("webm", "libvpx"),
        ("mpegts", "libx264"),
        ("flv", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
    ],
)
def test_any_choice_of_frames_gives_those_frames(format, codec):
    reader = read(clip(THREE_SECONDS, format, codec, gop=8))
    assert reader.clip.times == pytest.approx([time / 1000 for time in THREE_SECONDS])
    assert reader.clip.duration == pytest.approx(3, abs=0.11)
    for indices in [range(30), [0, 29], range(3, 30, 4), [7, 8, 23], *([each] for each in range(30))]:
        assert numbers(reader, indices) == list(indices)


def test_a_variable_rate_keeps_its_times():
    times = [0, 40, 80, 120, 2000, 2040, 5000]
    reader = read(clip(times))
    assert reader.clip.times == pytest.approx([time / 1000 for time in times])
    assert numbers(reader, [3, 4, 6]) == [3, 4, 6]


def test_a_trimmed_clip_shows_only_its_visible_frames():  # Field case 35
    data = trimmed(clip(range(0, 6000, 100)), seconds=4)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == 60
    reader = read(data)
    assert reader.clip.duration == pytest.approx(2, abs=0.11)
    assert numbers(reader, range(len(reader.clip.times))) == list(range(40, 60))


def test_a_recording_that_starts_between_keyframes_starts_at_the_next():
    data = clip(THREE_SECONDS, "mpegts", gop=10)
    reader = read(data[188 * 12 :])
    assert numbers(reader, range(len(reader.clip.times))) == list(range(10, 30))


def test_a_gif_is_a_clip():
    frames = [numbered(number) for number in range(4)]
    reader = read(
        saved(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=[100, 500, 100, 300])
    )
    assert reader.clip.times == pytest.approx([0, 0.1, 0.6, 0.7])
    assert numbers(reader, [1, 3]) == [1, 3]


@pytest.mark.parametrize(
    ("degrees", "mirrored", "size", "corner"),
    [
        (90, False, (32, 64), (2, 61)),
        (-90, False, (32, 64), (29, 2)),
        (180, False, (64, 32), (61, 29)),
        (0, True, (64, 32), (61, 2)),
    ],
)
def test_a_phones_clip_is_turned_upright(degrees, mirrored, size, corner):
    image = Image.new("RGB", (64, 32), WHITE)
    image.paste(BLUE, (0, 0, 16, 16))
    data = clip(
        [0, 100], draw=lambda _: image, setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    reader = read(data)
    (frame,) = reader.frames([1], WHITE)
    assert frame.size == (reader.clip.width, reader.clip.height) == size
    assert frame.getpixel(corner) == pytest.approx(BLUE, abs=16)


@pytest.mark.parametrize(
    ("format", "muxing"), [("mp4", {}), ("mp4", {"movflags": "frag_keyframe"}), ("matroska", {}), ("avi", {})]
)
def test_a_cut_off_clip_is_refused(format, muxing):
    data = clip(range(0, 20_000, 100), format, muxing=muxing)
    with pytest.raises(BadMedia, match="cut off"):
        read(data[: len(data) // 2])


def test_a_cut_off_gif_or_flv_is_refused():
    frames = [numbered(number) for number in range(40)]
    gif = saved(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=100)
    flv = clip(range(0, 20_000, 100), "flv")
    assert [len(read(data).clip.times) for data in (gif, gif[:-1], gif + b"tag", flv)] == [40, 40, 40, 200]
    for data in (gif, flv):
        for kept in (0.9, 0.71, 0.5):
            with pytest.raises(BadMedia, match="cut off"):
                read(data[: int(len(data) * kept)])


def encoded_with(parameters):
    return read(clip([0, 100], setup=lambda stream: stream.options.update({"x264-params": parameters})))


def test_interlacing_and_wide_pixels():
    assert numbers(encoded_with("interlaced=1"), [0, 1]) == [0, 1]
    assert encoded_with("sar=2/1").clip.width == 128


def test_a_colour_space_is_converted_or_refused():
    try:
        assert len(numbers(encoded_with("colormatrix=YCgCo"), [1])) == 1
    except BadMedia as error:
        assert "colour space" in str(error)  # noqa: PT017


@pytest.mark.parametrize("data", [b"not a video", tone(0.1), png(), clip([])], ids=range(4))
def test_what_has_no_frames_is_refused(data):
    with pytest.raises(BadMedia):
        read(data)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile own.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/own.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_cannot_open_a_file(tmp_path, monkeypatch, playlist):
    (tmp_path / "own.ts").write_bytes(clip(THREE_SECONDS, "mpegts"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadMedia, match="not a video in a format"):
        read(playlist.format(folder=tmp_path).encode())


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
@pytest.mark.parametrize(("name", "limit"), [("mm_max_pixels", 2000), ("mm_max_duration_secs", 2)])
def test_limits(format, name, limit):
    with pytest.raises(BadMedia, match=name.replace("_", "-")):
        read(clip(THREE_SECONDS, format), **{name: limit})
