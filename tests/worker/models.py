"""Tiny random-weight checkpoints, and what `transformers` makes of them."""

import json
import random
from contextlib import contextmanager
from functools import cache

VOCAB_SIZE = 320
EOS = 0
TOOL = 1
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def write_tokenizer(folder):
    """Byte-level and smaller than the model's vocabulary, as Qwen's is."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n")]
    pieces = [
        "<|endoftext|>",
        "<|tool|>",
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *map("".join, merges),
    ]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=pieces[EOS]).save_pretrained(folder)


def write_model(folder, family="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        # Wide enough that the output depends on the whole input.
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def change(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@contextmanager
def editing_weights(folder, file="model.safetensors"):
    from safetensors.torch import load, save_file

    weights = load((folder / file).read_bytes())
    yield weights
    save_file(
        {name: weight.contiguous() for name, weight in weights.items()}, folder / file, {"format": "pt"}
    )


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, 258), k=length)


class Reference:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._greedy = cache(self._generate)

    def greedy(self, prompt, count, **options):
        return self._greedy(tuple(prompt), count, **options)

    def logprobs(self, ids):
        """Row i is the distribution of token i + 1."""
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)

    def _generate(self, prompt, count, **options):
        import torch

        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **options
        )
        return output[0, len(prompt) :].tolist()
