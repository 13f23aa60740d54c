"""The workers: registration, health, breakers and leases."""
