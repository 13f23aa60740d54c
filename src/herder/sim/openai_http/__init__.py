"""A simulated worker's HTTP front: the OpenAI routes as vLLM serves them, and SGLang's `/generate`."""
