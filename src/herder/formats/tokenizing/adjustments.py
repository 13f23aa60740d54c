"""The changes that `transformers.AutoTokenizer` makes to a `tokenizer.json`, and so engines too."""

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from herder.formats.config import ModelConfig

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def adjust(tokenizer: Tokenizer, config: ModelConfig) -> None:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _apply_class_rules(tokenizer, config)
    _add_tokens(tokenizer, config)


def _apply_class_rules(tokenizer: Tokenizer, config: ModelConfig) -> None:
    """Two tokenizer classes put their own rules in place of the file's, for the model types that use them."""
    if config.model.get("model_type") not in (None, "llama", "gpt2"):
        return
    declared = str(config.tokenizer.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.tokenizer.get("add_prefix_space")
    if declared == "GPT2Tokenizer":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif declared == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        scheme = "never"
        if prefix_space is not False:
            scheme = "always" if config.tokenizer.get("legacy") else "first"
            steps.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.decoder = decoders.Sequence(steps)


def _add_tokens(tokenizer: Tokenizer, config: ModelConfig) -> None:
    in_file = tokenizer.get_added_tokens_decoder()
    overrides_file = "added_tokens_decoder" in config.tokenizer
    tokenizer.add_tokens(
        [
            AddedToken(**{name: fields[name] for name in _TOKEN_FIELDS if name in fields})
            for token, fields in config.added_tokens().items()
            if overrides_file or token not in in_file
        ]
    )
    known = {rule.content for rule in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in config.special_tokens() if token not in known])
