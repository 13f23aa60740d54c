"""A real tokenizer, and prompts for it."""

import random
from functools import cache

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from herder.core.errors import SetupError
from herder.sim.tokenizer import SimTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE_WORDS = 15


@cache
def smollm_folder(weights: bool = False) -> str:
    disable_progress_bars()
    files = ["*.json", "*.txt", *["*.safetensors"] * weights]
    try:
        return str(snapshot_download(SMOLLM, allow_patterns=files, ignore_patterns="*/*"))
    except OSError as error:
        raise SetupError(f"{SMOLLM} cannot be downloaded: {error}") from error


@cache
def smollm_tokenizer() -> SimTokenizer:
    return SimTokenizer(smollm_folder())


def prose(tokens: int, tokenizer: SimTokenizer, chance: random.Random) -> str:
    """Sentences of the vocabulary's 4,096 commonest words, about this many tokens long."""
    pieces = [text for _, text in chance.choices(tokenizer.words, k=tokens)]
    pieces[SENTENCE_WORDS :: SENTENCE_WORDS + 1] = "." * (tokens // (SENTENCE_WORDS + 1))
    return "".join(pieces).lstrip()
