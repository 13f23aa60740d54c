"""What a model's configuration files say."""

from collections.abc import Mapping
from typing import Any, get_args

from herder.core.media import Modality
from herder.formats.files import MEDIA_FILES, NAMED_TEMPLATES, ModelFiles

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
_LENGTH_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_ENCODERS = ("vision_config", "audio_config", "thinker_config", "img_processor")
# Under these, `max_position_embeddings` is the scaled length already.
_PRESCALED_ROPE = ("default", "llama3", "longrope", "su", "mrope")
# `model_max_length` is about 1e30 where it is unknown.
_UNKNOWN_LENGTH = 2**31


class ModelConfig:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        model = files.json("config.json")
        self.model: dict[str, Any] = model
        self._language_model: dict[str, Any] = model.get("text_config") or model.get("llm_config") or model
        self._generation = files.json("generation_config.json")
        self.tokenizer = files.json("tokenizer_config.json")
        if "added_tokens_decoder" not in self.tokenizer:
            self.tokenizer |= files.json("special_tokens_map.json")

    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the like, which templates use as variables."""
        named = {name: token for name, token in self.tokenizer.items() if name.endswith("_token")}
        if isinstance(extra := self.tokenizer.get("extra_special_tokens"), dict):
            named |= extra
        return {name: text for name, token in named.items() if (text := _content(token))}

    def special_tokens(self) -> list[str]:
        listed = self.tokenizer.get("extra_special_tokens") or self.tokenizer.get("additional_special_tokens")
        others = [_content(token) for token in listed] if isinstance(listed, list) else []
        named = self.named_tokens()
        # Tokens that the vocabulary lacks get their ids in this order.
        standard = [named.get(f"{kind}_token") for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
        return list(dict.fromkeys(text for text in (*standard, *named.values(), *others) if text))

    def added_tokens(self) -> dict[int, dict[str, Any]]:
        if (added := self.tokenizer.get("added_tokens_decoder")) is not None:
            return dict(sorted((int(token), fields) for token, fields in added.items()))
        special = self.special_tokens()
        return {
            token: {"content": text, "special": text in special, "normalized": text not in special}
            for text, token in sorted(self._files.json("added_tokens.json").items(), key=lambda item: item[1])
        }

    def chat_templates(self) -> dict[str, str]:
        """Jinja sources by name. A model's only template is named `default`."""
        files = self._files
        templates = {
            name.removeprefix(NAMED_TEMPLATES).removesuffix(".jinja"): files.text(name)
            for name in files.contents
            if name.startswith(NAMED_TEMPLATES)
        }
        if "chat_template.jinja" in files.contents:
            templates["default"] = files.text("chat_template.jinja")
        if templates:
            return templates
        found = files.json("chat_template.json").get("chat_template") or self.tokenizer.get("chat_template")
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return {"default": found} if isinstance(found, str) else dict(found or {})

    def media_files(self) -> dict[str, bytes]:
        """Empty for a model of text alone."""
        contents = self._files.contents
        if contents.keys().isdisjoint(MEDIA_FILES) and self.model.keys().isdisjoint(_ENCODERS):
            return {}
        return {name: contents[name] for name in ("config.json", *MEDIA_FILES) if name in contents}

    def placeholders(self, added_tokens: Mapping[str, int]) -> dict[Modality, str]:
        texts, named, found = {token: text for text, token in added_tokens.items()}, self.named_tokens(), {}
        for modality in get_args(Modality):
            token = self.model.get(f"{modality}_token_id", self.model.get(f"{modality}_token_index"))
            text = texts.get(token) if isinstance(token, int) else named.get(f"{modality}_token")
            if text and text in added_tokens:
                found[modality] = text
        return found

    def eos_token_ids(self) -> set[int]:
        ids: set[int] = set()
        for section in (self.model, self._language_model, self._generation):
            value = section.get("eos_token_id")
            ids.update(value if isinstance(value, list) else [value] if isinstance(value, int) else [])
        return {token for token in ids if isinstance(token, int) and token >= 0}

    def sampling_defaults(self) -> dict[str, float]:
        return {
            ours: max(value, 0)
            for theirs, ours in _SAMPLING_NAMES.items()
            if isinstance(value := self._generation.get(theirs), int | float)
        }

    def context_length(self) -> int | None:
        model = self._language_model
        length = next((model[name] for name in _LENGTH_NAMES if isinstance(model.get(name), int)), None)
        if length is None:
            stated = self.tokenizer.get("model_max_length")
            return stated if isinstance(stated, int) and stated < _UNKNOWN_LENGTH else None
        rope = model.get("rope_parameters") or model.get("rope_scaling") or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind in _PRESCALED_ROPE or str(self.model.get("model_type")).startswith("gemma3"):
            return int(length)
        if kind == "yarn":
            length = rope.get("original_max_position_embeddings", length)
        return int(length * (rope.get("factor") or 1))


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
