"""Seeded pictures and sounds, and a tokenizer whose merges reach across an expansion's edges."""

import functools

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models

from herder.media.families.base import Clip

_SPECIAL = """
    <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <image> <fake_token_around_image> <global-img>
    <|image|> <|patch|> <|image_start|> <|image_end|> <|tile_x_separator|> <|tile_y_separator|> [IMG]
    [IMG_BREAK] [IMG_END] <start_of_image> <image_soft_token> <end_of_image> <|begin_of_image|>
    <|end_of_image|> <|media_begin|> <|media_content|> <|media_pad|> <|media_end|> <|endoftext10|>
    <|endoftext11|> <|audio_bos|> <|AUDIO|> <|audio_eos|> <|audio_start|> <|audio_pad|> <|audio_end|> <s> </s>
"""
_MERGES = [("\n", "\n"), ("\n\n", "\n"), (" ", "<"), (" ", "\n\n")]


def new_tokenizer():
    pieces = ["\n", *map(chr, range(32, 127)), *map("".join, _MERGES)]
    result = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    result.add_special_tokens(_SPECIAL.split() + tags)
    return result


_tokenizer = functools.cache(new_tokenizer)


def encode(text):
    return _tokenizer().encode(text).ids


def picture(width, height, seed=0):
    """Coloured blocks under grain: a shift, a swap or another filter moves most values."""
    random = np.random.RandomState(seed)
    blocks = random.randint(32, 192, (height // 9 + 1, width // 7 + 1, 3), np.uint8)
    grain = random.randint(0, 32, (height, width, 3), np.uint8)
    return Image.fromarray(blocks.repeat(9, 0).repeat(7, 1)[:height, :width] + grain)


def sound(length):
    seconds = np.arange(length) / 16_000
    sweep = 0.4 * np.sin(2 * np.pi * (200 + 900 * (seconds % 3)) * seconds)
    return (sweep + np.random.RandomState(0).normal(0, 0.02, length)).astype(np.float32)


def steady_clip(width, height, frames, rate):
    return Clip(width=width, height=height, duration=frames / rate, times=[i / rate for i in range(frames)])


def array(tensor):
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)
