"""Requests to a tiny Qwen3-VL, whose greedy tokens are right only if each pixel and placeholder is."""

import io

import av
import numpy as np
from PIL import Image

from tests.media.samples import clip, data_url, saved

TOKENS = 12
CLIP_SIZE = (128, 96)


class Conversation:
    """A request's parts, beside the prompt and tensors that `transformers` has for them."""

    def __init__(self, checkpoint, media, salt=""):
        from transformers import Qwen2VLImageProcessorPil

        self._processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint)
        self._chance = np.random.default_rng(list(f"{salt}{media}".encode()))
        self.parts, self.text, self.tensors = [], "", {}
        sizes = [(333, 210), (150, 700)]
        for kind in media.split():
            self.add_video() if kind == "video" else self.add_image(sizes.pop())

    async def check(self, client, reference):
        prompt = f"<|im_start|>user\n{self.text}What is this?<|im_end|>\n<|im_start|>assistant\n"
        ids = reference.tokenizer.encode(prompt)
        expected = reference.greedy(ids, TOKENS, **self.tensors)
        mirrored = {name: each * (-1 if "pixel" in name else 1) for name, each in self.tensors.items()}
        assert reference.greedy(ids, TOKENS, **mirrored) != expected
        messages = [{"role": "user", "content": [*self.parts, {"type": "text", "text": "What is this?"}]}]

        reply = await client.chat(model=None, messages=messages, temperature=0, max_tokens=TOKENS)

        assert reply.status == 200, reply.raw
        assert reply.data["usage"]["prompt_tokens"] == len(ids)
        text = reference.tokenizer.decode(expected, skip_special_tokens=True)
        assert reply.data["choices"][0]["message"]["content"] == text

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
