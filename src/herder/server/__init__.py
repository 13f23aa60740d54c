"""The HTTP routes, and the wiring that makes a gateway of the other packages."""
