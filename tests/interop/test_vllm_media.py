"""A tiny Qwen3-VL on real vLLM, whose greedy tokens are right only if each pixel and placeholder is."""

import io
import tomllib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import herder
from tests.interop import peers
from tests.media.samples import clip, data_url, saved
from tests.worker.vision_models import VisionReference, write_qwen3_vl

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

MODEL = "tiny-qwen3-vl"
TOKENS = 12
PATHS = {"inline": "inline", "shm": "shm", "rdma": "remote"}
CLIP_SIZE = (128, 96)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, smollm):
    return write_qwen3_vl(tmp_path_factory.mktemp("checkpoint"), smollm)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return VisionReference(checkpoint)


def install_plugin(site):
    """As `pip install --no-deps herder` would, but beside vLLM's environment and not into it."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (site / "herder").symlink_to(Path(herder.__file__).parent)
    (info := site / "herder-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: herder\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n"
            for group, entries in project["entry-points"].items()
            for name, target in entries.items()
        )
    )


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, checkpoint, nixl_on_loopback):
    folder, site = tmp_path_factory.mktemp("vllm"), tmp_path_factory.mktemp("site")
    install_plugin(site)
    flags = (
        "--max-model-len",
        "2048",
        "--limit-mm-per-prompt",
        '{"image":2,"video":1}',
        "--skip-mm-profiling",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site))
        patch.setenv("SMG_MM_TENSOR_TRANSPORT", "rdma")
        with peers.vllm(folder, checkpoint, MODEL, "grpc", *flags) as url:
            yield url


class Conversation:
    """A request's parts, beside the prompt and tensors that `transformers` has for them."""

    def __init__(self, checkpoint, seed):
        from transformers import Qwen2VLImageProcessorPil

        self._processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint)
        self._chance = np.random.default_rng(seed)
        self.parts, self.text, self.tensors = [], "", {}

    def add_image(self, size):
        image = self._blotches(size)
        self.parts.append({"type": "image_url", "image_url": {"url": data_url(saved(image))}})
        output = self._processor(image, return_tensors="np")
        self._add(pixel_values=output["pixel_values"], image_grid_thw=output["image_grid_thw"])
        self.text += f"<|vision_start|>{'<|image_pad|>' * (len(output['pixel_values']) // 4)}<|vision_end|>"

    def add_video(self):
        """Four frames, all of which are sampled. The video processor needs torchvision, so the image
        processor cuts each frame, and two frames then share a patch."""
        data = clip([0, 500, 1000, 1500], draw=lambda _: self._blotches(CLIP_SIZE))
        self.parts.append({"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}})
        with av.open(io.BytesIO(data)) as container:
            frames = [frame.to_image() for frame in container.decode(video=0)]
        patches = self._processor(frames, return_tensors="np")["pixel_values"].reshape(2, 2, -1, 3, 2, 256)
        pairs = patches[..., 0, :].transpose(0, 2, 3, 1, 4).reshape(-1, 1536)
        self._add(pixel_values_videos=pairs, video_grid_thw=[[2, CLIP_SIZE[1] // 16, CLIP_SIZE[0] // 16]])
        for seconds in "0.2", "1.2":
            pads = "<|video_pad|>" * (len(pairs) // 8)
            self.text += f"<{seconds} seconds><|vision_start|>{pads}<|vision_end|>"

    def _blotches(self, size):
        return Image.fromarray(self._chance.integers(0, 256, (9, 9, 3), np.uint8)).resize(size)

    def _add(self, **tensors):
        for name, array in tensors.items():
            self.tensors[name] = np.concatenate(
                [self.tensors[name], array] if name in self.tensors else [array]
            )


@pytest.mark.parametrize("media", ["image", "video", "image video image"])
@pytest.mark.parametrize("mode", PATHS)
async def test_the_greedy_tokens_are_those_of_transformers(rig, vllm, checkpoint, reference, mode, media):
    # Each case has media of its own, or vLLM's caches would answer without a look at the tensors.
    conversation, sizes = Conversation(checkpoint, list(f"{mode}{media}".encode())), [(333, 210), (150, 700)]
    for kind in media.split():
        conversation.add_video() if kind == "video" else conversation.add_image(sizes.pop())
    prompt = f"<|im_start|>user\n{conversation.text}What is this?<|im_end|>\n<|im_start|>assistant\n"
    ids = reference.tokenizer.encode(prompt)
    expected = reference.greedy(ids, TOKENS, **conversation.tensors)
    mirrored = {name: each * (-1 if "pixel" in name else 1) for name, each in conversation.tensors.items()}
    assert reference.greedy(ids, TOKENS, **mirrored) != expected
    client = await rig.gateway(
        vllm,
        multimodal_tensor_transport=mode,
        rdma_listen_ip="127.0.0.1",
        rdma_listen_port=0,
        disable_retries=True,
    )
    content = [*conversation.parts, {"type": "text", "text": "What is this?"}]

    reply = await client.openai.chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=TOKENS
    )

    assert reply.usage.prompt_tokens == len(ids)
    assert reply.choices[0].message.content == reference.tokenizer.decode(expected, skip_special_tokens=True)
    pixels = sum(each.size for name, each in conversation.tensors.items() if "pixel" in name)
    assert await client.metric("smg_mm_tensor_bytes_total", path=PATHS[mode], runtime="vllm") >= pixels
    assert await client.metric("herder_mm_tensor_fallbacks_total") == 0
    assert (await client.workers())[0]["labels"]["supports_rdma_pull"] == "true"
