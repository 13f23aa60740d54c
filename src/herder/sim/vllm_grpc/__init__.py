"""A simulated worker's gRPC front: vLLM's service, with its quirks."""
