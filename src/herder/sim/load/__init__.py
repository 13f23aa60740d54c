"""The load tool: workloads, played against a URL in real time or a simulated fleet in virtual time."""
