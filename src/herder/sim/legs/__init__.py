"""A call's part in a handoff between workers. Fronts only describe it, on the `SimCall`."""
