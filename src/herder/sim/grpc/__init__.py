"""A simulated worker's gRPC front: each engine's service, with its quirks."""
