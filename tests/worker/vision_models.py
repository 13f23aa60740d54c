"""Tiny random-weight vision checkpoints, and what `transformers` makes of them.

Their greedy tokens depend on every pixel and position. Nothing of Herder is imported, so this also runs in
vLLM's environment.
"""

import json

# Wide enough that the output depends on the whole input.
INITIALIZER_RANGE = 0.2
TEXT_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    # The smallest that vLLM's CPU attention takes.
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "initializer_range": INITIALIZER_RANGE,
}
NORMALIZING = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}

QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
QWEN_TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content or [] -%}
      {%- if part.type in ('image', 'image_url') -%}
        <|vision_start|><|image_pad|><|vision_end|>
      {%- elif part.type in ('video', 'video_url') -%}
        <|vision_start|><|video_pad|><|vision_end|>
      {%- else -%}
        {{- part.text -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""

IDEFICS_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
IDEFICS_TEMPLATE = """\
{%- for message in messages -%}
  {{- message.role + ': ' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content or [] -%}
      {{- '<image>' if part.type in ('image', 'image_url') else part.text -}}
    {%- endfor -%}
  {%- endif -%}
  {{- '<end_of_utterance>\\n' -}}
{%- endfor -%}
{{- 'assistant:' if add_generation_prompt -}}
"""


def write_qwen3_vl(folder, tokenizer_folder):
    """Takes the tokenizer from `tokenizer_folder`, such as the `smollm` fixture.

    Images are scaled to between 4 and 256 tokens, and a clip to at most 256.
    """
    tokenizer = _write_tokenizer(folder, tokenizer_folder, QWEN_TOKENS.values(), QWEN_TEMPLATE)
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [12, 10, 10],
        "mrope_interleaved": True,
    }
    vision = {
        "depth": 3,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": TEXT_SHAPE["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0, 1],
        "initializer_range": INITIALIZER_RANGE,
    }
    _write_weights(
        folder,
        "qwen3_vl",
        text_config=_text_config(tokenizer) | {"rope_parameters": rope},
        vision_config=vision,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in QWEN_TOKENS.items()},
    )
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    _write_json(
        folder / "preprocessor_config.json",
        image_processor_type="Qwen2VLImageProcessorFast",
        size={"shortest_edge": 4 * 32**2, "longest_edge": 256 * 32**2},
        **shared | NORMALIZING,
    )
    _write_json(
        folder / "video_preprocessor_config.json",
        video_processor_type="Qwen3VLVideoProcessor",
        size={"shortest_edge": 4 * 32**2, "longest_edge": 2 * 256 * 32**2},
        **shared | NORMALIZING,
    )
    return folder


def write_idefics3(folder, tokenizer_folder, model_type="idefics3"):
    """SmolVLM's architecture, with tiles of 64 pixels and 4 tokens, at most 2 by 2 and the overview."""
    tokenizer = _write_tokenizer(folder, tokenizer_folder, IDEFICS_TOKENS, IDEFICS_TEMPLATE)
    vision = {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "image_size": 64,
        "patch_size": 16,
        "initializer_range": INITIALIZER_RANGE,
    }
    _write_weights(
        folder,
        model_type,
        text_config=_text_config(tokenizer) | {"model_type": "llama"},
        vision_config=vision,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    _write_json(
        folder / "preprocessor_config.json",
        processor_class="Idefics3Processor",
        image_processor_type="Idefics3ImageProcessor",
        do_image_splitting=True,
        max_image_size={"longest_edge": 64},
        size={"longest_edge": 128},
        resample=1,
        **NORMALIZING,
    )
    _write_json(folder / "processor_config.json", processor_class="Idefics3Processor", image_seq_len=4)
    return folder


def _write_tokenizer(folder, source, special_tokens, template):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def _text_config(tokenizer):
    return TEXT_SHAPE | {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _write_weights(folder, model_type, **config):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **config)).save_pretrained(
        folder
    )


def _write_json(path, **fields):
    path.write_text(json.dumps(fields, indent=2))


class VisionReference:
    def __init__(self, folder):
        from transformers import AutoModelForImageTextToText, AutoTokenizer

        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def greedy(self, prompt, count, **tensors):
        """`prompt` is the expanded ids. `tensors` are arrays, named and shaped as the processor gives them:

        - Qwen3-VL: `pixel_values`, `image_grid_thw`, `pixel_values_videos` and `video_grid_thw`
        - Idefics3: `pixel_values` and `pixel_attention_mask`, each with a leading axis of 1
        """
        import torch

        config, ids = self.model.config, torch.tensor([list(prompt)])
        inputs = {name: torch.as_tensor(array) for name, array in tensors.items()}
        if inputs and config.model_type == "qwen3_vl":
            inputs["mm_token_type_ids"] = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        # The model would otherwise shift a text prompt's positions as it did the last prompt's.
        self.model.model.rope_deltas = None
        output = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            **inputs,
        )
        return output[0, len(prompt) :].tolist()
