"""Conversations with tools and reasoning: what a template can do, and how a request is fitted to it."""
