"""The built-in PyTorch engine."""
