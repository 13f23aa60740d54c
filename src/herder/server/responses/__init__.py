"""Serves the Responses and Conversations APIs."""
