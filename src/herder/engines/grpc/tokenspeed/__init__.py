"""TokenSpeed's gRPC services: its scheduler, and its encoder."""
