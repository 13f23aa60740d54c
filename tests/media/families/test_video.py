import itertools
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.errors import InvalidRequest
from herder.media.families.base import Clip
from herder.media.families.sampling import MAX_CLIP_PIXELS
from tests.media.families.checkpoints import family
from tests.media.families.inputs import array, encode, picture, steady_clip

QWEN3 = family("qwen3_vl")
BOTH = [family("qwen2_5_vl"), QWEN3]


def run(subject, clip, **overrides):
    options = subject.options("video", overrides)
    sampling = subject.sample(clip, options)
    return sampling, subject.video((picture(64, 64, index) for index in sampling.indices), sampling, options)


def stamps(features):
    return [features.expansion.lead, *(text for text, _ in features.expansion.body if "seconds" in text)]


def test_a_frame_count_without_a_rate_decides_frames_timestamps_and_placeholders():
    # Field case 36
    sampling, features = run(QWEN3, steady_clip(64, 64, 90, 30), num_frames=12)
    assert len(sampling.indices) == 12
    assert stamps(features) == [f"<{time} seconds>" for time in (0.1, 0.7, 1.2, 1.8, 2.3, 2.8)]
    assert array(features.side_tensors["video_grid_thw"]).tolist() == [[6, 4, 4]]
    assert features.expansion.token_ids(encode).count(encode("<|video_pad|>")[0]) == 24


def test_a_varying_rate_is_sampled_by_time():
    """One second of 50 frames, a frame that stays for four, and one second more."""
    times = [i / 50 for i in range(51)] + [5 + i / 50 for i in range(50)]
    clip = Clip(width=64, height=64, duration=6, times=times)
    sampling, features = run(family("qwen2_5_vl"), clip, fps=1)
    assert (sampling.indices, sampling.repeats) == ((0, 47, 50), (1, 1, 4))
    assert array(features.side_tensors["second_per_grid_ts"]).tolist() == [2]

    sampling, features = run(QWEN3, clip, fps=1)
    assert (sampling.indices, sampling.repeats) == ((0, 50, 100), (1, 4, 1))
    assert stamps(features) == ["<0.6 seconds>", "<3.0 seconds>", "<5.4 seconds>"]
    groups = array(features.encoder_input.tensor("uint8")).reshape(3, 16, 3, 2, 256)
    held = [groups[group, :, :, slot].tobytes() for group in range(3) for slot in range(2)]
    assert [frame == held[1] for frame in held] == [False, True, True, True, True, False]


def test_times_rounded_to_milliseconds_are_a_constant_rate():
    exact = steady_clip(64, 64, 301, 30)
    rounded = Clip(width=64, height=64, duration=10.033, times=[round(time, 3) for time in exact.times])
    assert run(QWEN3, rounded)[0].indices == run(QWEN3, exact)[0].indices


@pytest.mark.parametrize("subject", BOTH)
def test_an_empty_clip_is_a_bad_request(subject):
    with pytest.raises(InvalidRequest, match="no frames"):
        run(subject, Clip(width=64, height=64, duration=0, times=[]))


def test_missing_frames_are_a_bad_request():
    options = QWEN3.options("video")
    with pytest.raises(InvalidRequest, match="after 1 of its 4"):
        QWEN3.video([picture(64, 64)], QWEN3.sample(steady_clip(64, 64, 20, 10), options), options)


@pytest.mark.parametrize("subject", BOTH)
def test_a_long_clip_stays_within_the_limit_unless_asked_to_exceed_it(subject):
    clip = steady_clip(1920, 1080, 18_000, 30)
    sampling = subject.sample(clip, subject.options("video"))
    assert len(sampling.times) == 768
    assert 768 * sampling.width * sampling.height <= MAX_CLIP_PIXELS
    with pytest.raises(InvalidRequest, match="min_pixels"):
        subject.sample(clip, subject.options("video", {"min_pixels": 10**9}))


def test_frames_are_not_kept():
    options, seen = QWEN3.options("video"), []
    sampling = QWEN3.sample(steady_clip(64, 64, 50, 10), options)

    def frames():
        for index in sampling.indices:
            assert sum(frame() is not None for frame in seen) <= 1
            frame = picture(64, 64, index)
            seen.append(weakref.ref(frame))
            yield frame

    QWEN3.video(frames(), sampling, options)
    assert len(seen) == 10


@given(
    st.sampled_from(BOTH),
    st.lists(st.floats(0, 3), min_size=1, max_size=30),
    st.sampled_from([{}, {"fps": 0.01}, {"fps": 60}, {"num_frames": 1}, {"num_frames": 9}]),
)
def test_placeholders_match_patches_for_any_timing(subject, gaps, overrides):
    *times, duration = itertools.accumulate(gaps, initial=0)
    sampling, features = run(subject, Clip(width=64, height=64, duration=duration, times=times), **overrides)
    assert sampling.indices == tuple(sorted(set(sampling.indices) & set(range(len(times)))))
    assert sum(sampling.repeats) == len(sampling.times)
    assert all(0 <= time <= duration + 1e-6 for time in sampling.times)
    placeholders = features.expansion.token_ids(encode).count(encode("<|video_pad|>")[0])
    assert 4 * placeholders == features.encoder_input.shape[0]
    assert 4 * placeholders == array(features.side_tensors["video_grid_thw"]).prod()
