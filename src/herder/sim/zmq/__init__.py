"""A simulated engine behind a direct ZMQ connection: vLLM's EngineCore, or TokenSpeed's scheduler."""
