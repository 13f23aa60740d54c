"""Requests whose encoding, prefill and decoding run on different workers."""
