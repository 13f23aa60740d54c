"""One adapter for each engine protocol."""
