"""A gateway under mixed load and faults, checked for wrong answers and leaks. See docs/soak.md."""
