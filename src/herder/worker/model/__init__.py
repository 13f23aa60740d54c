"""Everything that touches weights: loading, attention, sampling and embedding."""
