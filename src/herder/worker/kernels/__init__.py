"""The operations that have a Triton kernel, and their PyTorch references."""
