"""Moves a prompt's KV cache, and its media's embeddings, from the worker that made them to the next."""
