"""The folder of a worker's socket files."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from herder.core.errors import SetupError


def prepare_folder(files: Sequence[str]) -> None:
    """The protocol has no authentication, so the folder is all that guards it. Binding replaces any file."""
    folder = Path(files[0]).parent
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISLNK(found.st_mode) or found.st_uid != os.geteuid():
            raise SetupError(f"The folder of its sockets, {folder}, is a link or belongs to another user")
        for file in map(Path, files):
            if os.path.lexists(file) and not stat.S_ISSOCK(file.lstat().st_mode):
                raise SetupError(f"{file} is in the way of its socket")
    except OSError as error:
        raise SetupError(f"The folder of its sockets, {folder}, cannot be used: {error.strerror}") from None
