"""Mixtures of experts, in one process or spread over several ranks."""
