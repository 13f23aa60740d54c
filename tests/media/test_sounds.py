import numpy as np
import pytest

from herder.media.decoding.sounds import decode_sound
from herder.media.errors import BadMedia
from herder.settings.media import MediaSettings
from tests.media.samples import clip, tone


def decode(data, **limits):
    return decode_sound(data, 16_000, MediaSettings(**limits))


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 44100),
        ("wav", "pcm_f32le", 16000),
        ("wav", "pcm_mulaw", 8000),
        ("flac", "flac", 48000),
        ("mp3", "libmp3lame", 44100),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
        ("mp4", "aac", 44100),
        ("adts", "aac", 44100),
        ("aiff", "pcm_s16be", 22050),
    ],
)
def test_a_tone_keeps_its_length_pitch_and_level(format, codec, rate):
    samples = decode(tone(1, format, codec, rate))
    assert (samples.dtype, samples.ndim) == (np.float32, 1)
    assert len(samples) == pytest.approx(16_000, rel=0.06)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440
    assert samples[4000:12_000].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.06)


def test_joined_recordings_may_differ_in_rate():
    data = tone(1, "mp3", "libmp3lame", 44100) + tone(1, "mp3", "libmp3lame", 32000)
    assert len(decode(data)) == pytest.approx(32_000, rel=0.1)


def test_a_wav_of_unstated_length_is_read_whole():
    data = tone(1)
    at = data.index(b"data") + 4
    assert len(decode(data[:at] + b"\xff\xff\xff\xff" + data[at + 4 :])) == 16_000


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("aiff", "pcm_s16be"),
        ("caf", "pcm_s16le"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("webm", "libopus"),
    ],
)
def test_a_cut_off_sound_is_refused(format, codec):
    data = tone(2, format, codec, 48000)
    assert len(decode(data)) == pytest.approx(32_000, rel=0.01)
    for kept in (0.9, 0.5, 0.001):
        with pytest.raises(BadMedia, match="cut off"):
            decode(data[: int(len(data) * kept)])


def test_a_browsers_recording_states_no_length():
    data = tone(1, "webm", "libopus", 48000)
    at = data.index(b"\x18\x53\x80\x67") + 4
    assert len(decode(data[:at] + b"\x01" + b"\xff" * 7 + data[at + 8 :])) == pytest.approx(16_000, rel=0.01)


@pytest.mark.parametrize("data", [b"not a sound", clip([0, 100]), tone(0.1)[:78]], ids=range(3))
def test_what_has_no_samples_is_refused(data):
    with pytest.raises(BadMedia):
        decode(data)


@pytest.mark.parametrize(
    ("name", "limit"), [("mm_audio_max_decoded_bytes", 1000), ("mm_max_duration_secs", 0.5)]
)
def test_limits(name, limit):
    with pytest.raises(BadMedia, match=name.replace("_", "-")):
        decode(tone(1), **{name: limit})
