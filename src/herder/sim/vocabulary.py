"""The simulator's tokenizer: byte-level BPE in which each of `WORDS` is one token, after a space or not."""

import json
import random
from itertools import product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SYLLABLES = tuple(map("".join, product("bdfghjklmnprstvz", "aiou")))
WORDS = tuple(map("".join, product(SYLLABLES, SYLLABLES)))
END_OF_TURN = "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + (message['content'] or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def random_text(tokens: int, seed: int | str = 0) -> str:
    """Text of exactly this many tokens. For one seed, a longer text starts with any shorter one."""
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))


def write_tokenizer(folder: Path) -> None:
    merges = [
        *((syllable[0], syllable[1]) for syllable in SYLLABLES),
        *product(SYLLABLES, SYLLABLES),
        *(("Ġ", word) for word in WORDS),
    ]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", END_OF_TURN])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TURN,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(END_OF_TURN)}
    (folder / "config.json").write_text(json.dumps(model))
