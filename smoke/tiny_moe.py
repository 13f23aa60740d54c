"""Writes a tiny Qwen3-MoE with random weights to a folder. NumPy draws them, the same in any version."""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from herder.sim.tokenizer import load_tokenizer
from herder.sim.vocabulary import write_tokenizer

folder, tokenizer, chance = sys.argv[1], load_tokenizer(), np.random.RandomState(0)
config = AutoConfig.for_model(
    "qwen3_moe",
    vocab_size=tokenizer.vocab_size,
    eos_token_id=tokenizer.eos,
    hidden_size=128,
    head_dim=64,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_hidden_layers=2,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    max_position_embeddings=1024,
)
model = AutoModelForCausalLM.from_config(config)
for _, weight in sorted(model.named_parameters()):
    if weight.dim() > 1:
        weight.data = torch.from_numpy(chance.normal(0, 0.2, weight.shape)).float()
write_tokenizer(Path(folder))
model.save_pretrained(folder)
