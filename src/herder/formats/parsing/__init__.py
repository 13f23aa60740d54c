"""Incremental parsers that turn a model's text into text, reasoning and tool-call parts."""
