"""History in Redis or Valkey."""
