"""HTTP/1.1, HTTP/2 and gRPC clients that deliver data through callbacks."""
