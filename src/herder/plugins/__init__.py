"""Code of the operator's own that runs in the gateway."""
