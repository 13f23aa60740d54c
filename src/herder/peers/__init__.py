"""What a gateway's processes and replicas share, and the bus that carries it."""
