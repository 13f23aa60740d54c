"""Paths as a user writes them."""

import os
from pathlib import Path


def user_path(written: str) -> Path:
    """As in a shell, the `~` of an unknown user stays. `Path.expanduser` raises `RuntimeError` for it."""
    return Path(os.path.expanduser(written))  # noqa: PTH111
