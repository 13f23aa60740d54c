"""Golden smoke tests: a suite of requests, whose answers must stay what they were."""
