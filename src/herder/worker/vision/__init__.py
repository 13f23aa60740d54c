"""Vision models: from an item's tensors to embeddings, and from those to the decoder's inputs."""
