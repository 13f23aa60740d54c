"""The other direction: a `Request` as an upstream's body, and the upstream's stream as events."""
