"""The client dialects. Each turns bytes into a request and events into bytes, with no I/O."""
