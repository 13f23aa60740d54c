"""vLLM's gRPC service, which the built-in engine speaks too."""
