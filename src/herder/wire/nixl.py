class NixlError(Exception):
    """NIXL is missing, or it failed."""
