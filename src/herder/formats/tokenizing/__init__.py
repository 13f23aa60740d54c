"""Text to token ids: reference encoders, and faster ones that are checked against them."""
