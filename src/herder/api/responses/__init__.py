"""OpenAI's Responses API, and the items that it shares with the Conversations API."""
