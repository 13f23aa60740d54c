"""Tiny models, trained on the spot, and a record of a reader's events."""

import base64
import functools
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from herder.core.request import Message, Request, Text
from herder.formats.load import load_format
from herder.settings.gateway import ModelSettings

CORPUS = [
    "Hello world, the quick brown fox jumps over the lazy dog. It's 12345 o'clock!\n\n",
    "def read(path):\n    return open(path).read()  # a;b|c",
    "你好，世界 naïve café user assistant system",
] * 4
SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
BOS, EOS, TURN = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@functools.cache
def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


@functools.cache
def sentencepiece():
    """Laid out as Llama 2's file is."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS + byte_tokens, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    fields = json.loads(tokenizer.to_str())
    return json.dumps(
        fields | {"pre_tokenizer": None, "added_tokens": fields["added_tokens"][: len(SPECIALS)]}
    )


@functools.cache
def wordpiece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.train_from_iterator(
        CORPUS, trainers.WordPieceTrainer(special_tokens=SPECIALS, show_progress=False)
    )
    tokenizer.post_processor = processors.BertProcessing(("</s>", EOS), ("<s>", BOS))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    return tokenizer.to_str()


def tiktoken_ranks():
    words = ["He", "ll", "llo", "Hello", " w", "or", " wor", "ld", " world", "12", "123", "aa", "aaaa", "  "]
    han = ["你".encode()[:2], "你".encode(), "a你".encode()]
    return [bytes([byte]) for byte in range(256)] + [word.encode() for word in words] + han


def write_kimi(folder):
    ranks = tiktoken_ranks()
    lines = [b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(ranks)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<|tool_call_begin|>", False)}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            len(ranks) + offset: {"content": text, "special": special}
            for offset, (text, special) in added.items()
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_model(folder, tokenizer=None, files=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer or byte_level())
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | config
    for name, content in {"tokenizer_config.json": config, **(files or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def load(folder, **settings):
    return load_format(str(folder), ModelSettings(**settings))


def say(role, *texts):
    return Message(role, [Text(text) for text in texts])


def chat(*messages, **fields):
    return Request(model=None, messages=list(messages) or [say("user", "Hello")], **fields)


def completion(*prompts, **fields):
    return Request(model=None, prompts=list(prompts), **fields)


class Recording:
    def __init__(self):
        self.events = []

    def __getattr__(self, name):
        return lambda choice, *values: self.events.append((name, *values))

    def values(self, name):
        return [event[1] for event in self.events if event[0] == name]

    @property
    def text(self):
        return "".join(self.values("delta"))

    @property
    def ending(self):
        (finish,) = self.values("finish")
        return finish
