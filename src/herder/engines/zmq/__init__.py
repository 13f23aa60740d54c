"""Engines that are driven directly, over the ZMQ sockets of their scheduler."""
