"""Keeps the fleet in step with the pods of a cluster, or with a file."""
