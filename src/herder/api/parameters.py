"""The parameters of OpenAI, vLLM and SGLang that `Request` has no place for, across the dialects."""

from collections.abc import Mapping

from herder.api.fields import Fields

HINTS = frozenset(
    {
        "cache_control",
        "conversation_id",
        "custom_labels",
        "log_metrics",
        "metadata",
        "no_logs",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "rid",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "user",
    }
)
"""These leave the answer as it is."""

RELAY_ONLY: Mapping[str, object] = {
    "allowed_token_ids": None,
    "bad_words": None,
    "bootstrap_host": None,
    "bootstrap_pair_key": None,
    "bootstrap_port": None,
    "bootstrap_room": None,
    "cache_salt": None,
    "custom_logit_processor": None,
    "custom_params": None,
    "data_parallel_rank": None,
    "ec_transfer_params": None,
    "extra_key": None,
    "guided_whitespace_pattern": None,
    "kv_transfer_params": None,
    "length_penalty": 1,
    "logits_processors": None,
    "logprob_token_ids": None,
    "lora_id": None,
    "lora_path": None,
    "media_io_kwargs": None,
    "mm_processor_kwargs": None,
    "repetition_detection": None,
    "return_hidden_states": False,
    "return_prompt_text": False,
    "return_routed_experts": False,
    "return_token_offsets": False,
    "return_tokens_as_token_ids": False,
    "routed_experts_prompt_start": 0,
    "session_params": None,
    "spaces_between_special_tokens": True,
    "stop_regex": None,
    "thinking_token_budget": -1,
    "truncate_prompt_tokens": None,
    "truncation_side": None,
    "vllm_xargs": None,
    "watermarking": False,
}
"""These change it, unless they have the value given here."""

CHAT_RELAY_ONLY: Mapping[str, object] = {
    **RELAY_ONLY,
    "audio": None,
    "chat_template": None,
    "documents": None,
    "echo": False,
    "include_reasoning": True,
    "modalities": ["text"],
    "moderation": None,
    "prediction": None,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "verbosity": "medium",
}

CHAT_ONLY: Mapping[str, object] = {
    **CHAT_RELAY_ONLY,
    "add_generation_prompt": True,
    "add_special_tokens": False,
    "best_of": 1,
    "continue_final_message": False,
    "function_call": None,
    "functions": None,
    "logprobs": False,
    "n": 1,
    "parallel_tool_calls": True,
    "prompt_logprobs": None,
    "reasoning": None,
    "return_token_ids": False,
    "top_logprobs": 0,
}
"""What Messages and Responses must refuse of chat's parameters, unless they have read it as their own."""


def note_web_search(fields: Fields) -> None:
    """It fits no table, since even an empty object turns the search on."""
    if fields.take("web_search_options") is not None:
        fields.relay_only("web_search_options")
