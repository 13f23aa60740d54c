"""Each model family's way from pixels and samples to tensors and prompt tokens."""
