"""Ports that a test needs again after a time in which nothing listens on them."""

import socket


def keep_port(stack, port=0):
    """The kernel gives it to nobody who asks for any free port, but a server that names it can listen."""
    keeper = stack.enter_context(socket.socket())
    keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    keeper.bind(("127.0.0.1", port))
    return keeper.getsockname()[1]
