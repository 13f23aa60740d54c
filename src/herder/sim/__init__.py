"""Simulated workers and load generation, for tests, benchmarks and capacity planning."""
