import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.errors import InvalidRequest, Unsupported
from herder.media.families.options import Options
from tests.media.families.checkpoints import family
from tests.media.families.inputs import encode, picture

QWEN = family("qwen3_vl")


def tokens(checkpoint, size, /, **overrides):
    subject = family(checkpoint)
    features = subject.image(picture(*size), subject.options("image", overrides))
    return len(features.expansion.token_ids(encode))


@pytest.mark.parametrize(
    "spelling",
    [
        {"max_pixels": "100000"},
        {"max_pixels": 1e5, "min_pixels": None},
        {"size": {"longest_edge": 100_000}},
        {
            "max_pixels": 5_000_000,
            "images_kwargs": {"max_pixels": 100_000},
            "videos_kwargs": {"max_pixels": 7},
        },
        {"max_pixels": 100_000, "fps": 4, "detail": " High "},
    ],
)
def test_spellings_of_one_override_are_one_value(spelling):
    options, plain = QWEN.options("image", spelling), QWEN.options("image", {"max_pixels": 100_000})
    assert (options, hash(options), options.key) == (plain, hash(plain), plain.key)
    assert options.key != QWEN.options("image").key


def test_a_part_overrides_its_request():
    options = QWEN.options("video", {"num_frames": 8, "max_pixels": 90_000}, {"fps": 1})
    assert (options.num_frames, options.fps, options.max_pixels) == (0, 1, 90_000)


def test_an_inherited_bound_gives_way():
    assert tokens("qwen3_vl", (64, 64), max_pixels=4096) == 4
    assert QWEN.options("video", {"max_frames": 2}).min_frames == 2


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"do_image_splitting": False}, "do_image_splitting"),
        ({"patch_size": 8}, "patch_size"),
        ({"key": 1}, "key"),
        ({"size": {"height": 100}}, "height"),
        ({"size": 100}, "size"),
        ({"max_pixels": 0}, "max_pixels"),
        ({"max_pixels": True}, "max_pixels"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "min_pixels"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"image_mean": [1, 1]}, "image_mean"),
        ({"image_mean": "nan"}, "image_mean"),
        ({"fps": "inf"}, "fps"),
        ({"fps": 1, "num_frames": 4}, "num_frames"),
        ({"num_frames": 10**6}, "num_frames"),
        ({"detail": "medium"}, "detail"),
        ({"videos_kwargs": {"videos_kwargs": {}}}, "videos_kwargs"),
    ],
)
def test_an_override_that_cannot_apply_is_named(overrides, named):
    with pytest.raises(InvalidRequest, match=f"`{named}`"):
        QWEN.options("video", overrides)


@pytest.mark.parametrize(
    ("checkpoint", "overrides", "named"),
    [
        ("qwen3_vl", {"min_pixels": 10**10}, "min_pixels"),
        ("pixtral", {"size": {"longest_edge": 2048}}, "longest_edge"),
    ],
)
def test_a_size_out_of_bounds_is_refused(checkpoint, overrides, named):
    with pytest.raises(InvalidRequest, match=named):
        tokens(checkpoint, (8, 8), **overrides)


@pytest.mark.parametrize(
    "checkpoint",
    [
        "qwen3_vl",
        "smolvlm",
        "llava_next",
        "llama4",
        "phi3_v",
        "phi4",
        "pixtral",
        "kimi_k25",
        "deepseek_vl2",
        "glm4v",
    ],
)
def test_low_detail_costs_fewer_tokens(checkpoint):
    assert tokens(checkpoint, (900, 600), detail="low") < tokens(checkpoint, (900, 600), detail="high")


def test_a_modality_that_the_family_lacks_is_refused():
    with pytest.raises(Unsupported, match="audio"):
        QWEN.options("audio")


NAMES = st.sampled_from([*Options.__struct_fields__, "size", "shortest_edge", "videos_kwargs", "other"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=4
)


@given(st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_json_is_usable_or_a_bad_request(overrides):
    try:
        options = QWEN.options("video", overrides)
    except InvalidRequest:
        return
    assert options.min_pixels <= options.max_pixels
    assert options.min_frames <= options.max_frames
    assert b"null" not in options.key


def test_a_bound_on_frames_is_never_dropped():
    assert QWEN.options("video", {"num_frames": 20}, {"max_frames": 4}).num_frames == 4
    assert QWEN.options("video", {"num_frames": 2}, {"min_frames": 8}).num_frames == 8
    assert QWEN.options("video", {"max_frames": 4}, {"num_frames": 20}).num_frames == 20
    with pytest.raises(InvalidRequest, match="max_frames"):
        QWEN.options("video", {"num_frames": 20, "max_frames": 4})


@pytest.mark.parametrize("modality", ["image", "video"])
def test_asking_for_sampling_changes_nothing(modality):
    assert QWEN.options(modality, {"fps": 1, "do_sample_frames": True}) == QWEN.options(modality, {"fps": 1})
    with pytest.raises(InvalidRequest, match="do_sample_frames"):
        QWEN.options(modality, {"do_sample_frames": False})
