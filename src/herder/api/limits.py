"""The most that one request may ask for. `docs/api.md` states these."""

MAX_N = 1024
MAX_CHOICES = 4096
"""Prompts times `n`."""
MAX_INPUTS = 16384
"""Of one request to embed, tokenize or detokenize."""
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_TOP_LOGPROBS = 1024
MAX_DEPTH = 128
"""Of the free-form JSON that templates and grammar compilers walk recursively."""
MAX_INT32 = 2**31 - 1
"""Token ids and counts travel to engines in 32 bits."""
MAX_FLOAT32 = 3e38
