"""A request's way from admission to its last event: lanes, retries and migration."""
