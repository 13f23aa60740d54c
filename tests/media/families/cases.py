"""The inputs on which the families are compared with their references, and Herder's result for one."""

import json
from dataclasses import dataclass, field

import numpy as np

from tests.media.families.checkpoints import family
from tests.media.families.inputs import array, encode, picture, sound, steady_clip

SIZES = [
    (800, 600),
    (333, 1001),
    (1920, 1080),
    (336, 336),
    (1, 1),
    (17, 45),
    (1500, 41),
    (70, 2450),
    (673, 448),
]
LARGE = (3100, 2900)
IMAGE_FAMILIES = [
    *("qwen2_vl", "qwen3_vl", "smolvlm", "llava", "llava_padded", "llava_next", "llama4", "phi4"),
    *("pixtral", "mistral3", "kimi_k25", "gemma3", "deepseek_vl2", "glm4v"),
]


@dataclass
class Case:
    checkpoint: str
    modality: str
    source: tuple
    """Width and height, and for a video frames and their rate; for a sound, samples."""
    overrides: dict = field(default_factory=dict)

    @property
    def name(self):
        words = [self.checkpoint, self.modality, "x".join(map(str, self.source))]
        return "-".join(words + [json.dumps(self.overrides, separators=",:")] * bool(self.overrides))

    @property
    def prompt(self):
        inline = family(self.checkpoint).anchors[self.modality].inline
        return f"See\n{inline}\nit." if self.checkpoint == "gemma3" else f"See {inline}\nit."


@dataclass
class Result:
    ids: list
    values: np.ndarray
    sides: dict


def _area(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


def _cases():
    for name in IMAGE_FAMILIES:
        yield from (Case(name, "image", size) for size in SIZES)
        if name != "deepseek_vl2":
            yield Case(name, "image", (300, 200), {"image_std": [0.2, 0.3, 0.4]})
    yield from (Case(name, "image", LARGE) for name in ("llama4", "phi4", "kimi_k25", "glm4v"))
    yield Case("kimi_k25", "image", (8000, 100))
    for size in SIZES[:4]:
        yield Case("qwen2_5_vl", "image", size, {"min_pixels": 200_000, "max_pixels": 300_000})
        yield from (Case(name, "image", size, _area(150_000, 250_000)) for name in ("qwen3_vl", "glm4v"))
        yield Case("smolvlm", "image", size, {"do_image_splitting": False})
        yield Case("smolvlm", "image", size, {"size": {"longest_edge": 700}})
        yield Case("pixtral", "image", size, {"size": {"longest_edge": 500}})
        yield Case("gemma3", "image", size, {"do_pan_and_scan": True})
        yield Case("llama4", "image", size, {"max_patches": 4})
        yield Case("phi4", "image", size, {"dynamic_hd": 4})
    yield Case("smolvlm", "image", (800, 600), {"size": {"longest_edge": 400}})
    for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        for clip in (160, 120, 90, 30), (90, 200, 77, 25), (20, 50, 3, 10), (64, 48, 211, 30_000 / 1001):
            yield Case(name, "video", clip)
        yield Case(name, "video", (160, 120, 90, 30), {"num_frames": 12})
        yield Case(name, "video", (160, 120, 90, 30), {"fps": 5})
        yield Case(name, "video", (160, 120, 90, 30), {"image_std": [0.2, 0.3, 0.4]})
        yield Case(name, "video", (320, 240, 5, 2), _area(4096, 50_000))
        yield Case(name, "video", (320, 240, 1, 25), _area(4096, 100_000))
    # Five frames fit this budget as they are, but they are encoded as six.
    yield Case("qwen3_vl", "video", (320, 256, 5, 2), _area(4096, 5 * 320 * 256))
    yield Case("qwen3_vl", "video", (64, 64, 4, 2), {"num_frames": 7})
    yield Case("qwen3_vl", "video", (64, 48, 7, 2), _area(200_000, 400_000))
    for name in ("qwen2_audio", "qwen3_asr"):
        yield from (Case(name, "audio", (length,)) for length in (321, 4000, 16_000, 16_161, 77_777, 480_000))
    yield Case("qwen3_asr", "audio", (700_001,))


CASES = list(_cases())


def features_of(case):
    subject = family(case.checkpoint)
    options = subject.options(case.modality, case.overrides)
    if case.modality == "image":
        return subject.image(picture(*case.source), options)
    if case.modality == "audio":
        return subject.audio(sound(*case.source), options)
    sampling = subject.sample(steady_clip(*case.source), options)
    return subject.video((picture(*case.source[:2], index) for index in sampling.indices), sampling, options)


def ours(case):
    features, anchor = features_of(case), family(case.checkpoint).anchors[case.modality]
    before, after = case.prompt.split(anchor.text)
    expansion = features.expansion
    return Result(
        encode(before + expansion.lead) + expansion.token_ids(encode) + encode(expansion.trail + after),
        array(features.encoder_input.tensor("float32")),
        {name: array(tensor) for name, tensor in features.side_tensors.items()},
    )


def tolerance(case):
    """Two levels of 255, as they are once normalized; for a sound, 0.04 dB."""
    if case.modality == "audio":
        return 1e-3
    return 2.001 / 255 / min(family(case.checkpoint).options(case.modality, case.overrides).image_std)
