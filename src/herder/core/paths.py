"""Paths as a user writes them."""

import os
from pathlib import Path


def user_path(written: str) -> Path:
    """As in a shell, the `~` of an unknown user stays. `Path.expanduser` raises `RuntimeError` for it."""
    return Path(os.path.expanduser(written))  # noqa: PTH111


def is_stream(written: str) -> bool:
    """Whether a second read would not give what the first did, as with a pipe or a terminal."""
    try:
        path = user_path(written)
        return (path.is_fifo() or path.is_socket() or path.is_char_device()) and not path.samefile(os.devnull)
    except OSError:
        return False  # Whoever reads it will say why it cannot.
