"""A relayed body as the legs of a split request are sent it, and their replies as one. No I/O."""
