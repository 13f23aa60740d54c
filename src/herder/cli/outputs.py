"""The files that a command writes, at no risk to those that the user has."""

import contextlib
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from herder.core.errors import SetupError

IRREPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
"""For a file that can only be written in place: its folder is another's, or it is mounted by itself."""


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    """By flag. Called before the run, so that neither the run nor an input is lost to a typo."""
    taken = {_identity(path): f"{path}, which the run reads" for path in inputs}
    for flag, path in outputs.items():
        if path is None:
            continue
        try:
            if not path.parent.is_dir():
                raise SetupError(f"cannot write {path}: there is no folder {path.parent}")
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise SetupError(f"cannot write {path}: it is a folder, or read-only")
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}") from None
        if (identity := _identity(path)) in taken and not _is_device_or_pipe(path):
            raise SetupError(f"{flag} would overwrite {taken[identity]}; name another file")
        taken[identity] = f"the file of {flag}"


def write_output(path: Path, content: bytes) -> None:
    """If it fails, the old file is still whole."""
    try:
        if (descriptor := _descriptor_named(path)) is not None:
            sys.stdout.flush()
            with os.fdopen(descriptor, "wb", closefd=False) as stream:
                stream.write(content)
        elif _is_device_or_pipe(path) or not _replace(Path(os.path.realpath(path)), content):
            path.write_bytes(content)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _is_device_or_pipe(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _descriptor_named(path: Path) -> int | None:
    """It may lead to a file that the shell has opened, and that holds other output too."""
    if path.parent == Path("/dev/fd") and path.name.isdecimal():
        return int(path.name)
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(str(path))


def _replace(target: Path, content: bytes) -> bool:
    draft = target.with_name(f".herder-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                with contextlib.suppress(OSError):  # Not every file system or user can.
                    shutil.copymode(target, draft)
                    os.chown(draft, target.stat().st_uid, target.stat().st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno in IRREPLACEABLE:
            return False
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return True
