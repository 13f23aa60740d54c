"""OpenAI's Completions API, for plain prompts."""
