"""One adapter for each engine's gRPC service."""
