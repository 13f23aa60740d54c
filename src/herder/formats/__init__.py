"""Tokenizers, chat templates, and the readers that turn token ids into events."""
