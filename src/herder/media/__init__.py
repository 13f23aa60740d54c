"""Fetching, decoding and preprocessing images, video and audio."""
