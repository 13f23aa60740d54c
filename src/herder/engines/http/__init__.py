"""Engines that serve the OpenAI API over HTTP."""
