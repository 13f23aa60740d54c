"""Which gateways on this machine are alive. Each locks a file, which the kernel frees when it dies."""

import fcntl
import os
import secrets
from pathlib import Path


class Owners:
    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        self._folder = Path()
        self._descriptor: int | None = None

    def join(self, folder: Path) -> None:
        """Needs the database's write lock, or another gateway could clear a file not yet locked."""
        if self._descriptor is not None:
            return
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        for file in folder.iterdir():
            if self.has_died(file.name):
                file.unlink(missing_ok=True)
        self._descriptor = os.open(folder / self.name, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def leave(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def has_died(self, name: str) -> bool:
        try:
            with (self._folder / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return True
        except OSError:
            return False
        return True
