"""The load tool: traces and workloads, run against a URL in real time or a simulated fleet in virtual time."""
