"""Follows a JSON file that lists the workers, in SMG's format."""

import asyncio
import json
import stat
import time
from typing import Annotated, Any, get_args

import msgspec

from herder.core.errors import HerderError
from herder.core.handoff import Role
from herder.core.paths import user_path
from herder.engines.urls import parse_worker_url
from herder.fleet.discovery.findings import Findings, Found, Place
from herder.fleet.discovery.reconciler import SOURCE_FIELDS
from herder.fleet.spec import WorkerSpec
from herder.settings.values import did_you_mean, quoted

POLL_SECS = 0.25
MAX_BYTES = 8 * 2**20
FIELDS = ("id", "url", "worker_type", *SOURCE_FIELDS)
PART = "file"


class _Listing(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1, le=1)]
    workers: list[dict[str, Any]]


class WorkerFile:
    """Polls, since no file event tells of a swapped symlink's target or of a network file system."""

    def __init__(self, path: str, reread_secs: float, findings: Findings) -> None:
        self._path = user_path(path)
        self._reread_secs = reread_secs
        self._findings = findings

    async def follow(self) -> None:
        seen, due = None, 0.0
        while True:
            stamp = await asyncio.to_thread(self._stamp)
            if stamp != seen or time.monotonic() >= due:
                seen, due = stamp, time.monotonic() + self._reread_secs
                await self._refresh()
            await asyncio.sleep(min(POLL_SECS, self._reread_secs))

    async def _refresh(self) -> None:
        try:
            workers = await asyncio.to_thread(self._read)
        except OSError as error:
            self._findings.failed(PART, "unreadable", f"Cannot read {self._path}: {error.strerror}")
        except ValueError as error:
            self._findings.failed(PART, "invalid", f"{self._path} is not a valid list of workers: {error}")
        else:
            self._findings.replace(PART, {PART: workers})
            self._findings.succeeded(PART)

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> list[Found]:
        if not stat.S_ISREG(self._path.stat().st_mode):
            raise ValueError("it is not a regular file")
        with self._path.open("rb") as file:
            return parse_workers(file.read(MAX_BYTES + 1))


def parse_workers(data: bytes) -> list[Found]:
    """All of the workers, or a `ValueError`: a list with one left out would drain that one."""
    workers = []
    numbers: dict[Place | str, int] = {}
    for number, record in enumerate(_listing(data).workers, 1):
        try:
            workers.append(found := _worker(record))
        except (ValueError, HerderError, msgspec.ValidationError) as error:
            raise ValueError(f"worker {number}: {error}") from None
        for what, key in (("address", found.place), ("id", found.instance)):
            if numbers.setdefault(key, number) != number:
                raise ValueError(f"workers {numbers[key]} and {number} have the same {what}")
    return workers


def _listing(data: bytes) -> _Listing:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    try:
        # JSON's rules tell UTF-8, -16 and -32 apart, with or without a byte order mark.
        if not (text := data.decode(json.detect_encoding(data))).strip():
            raise ValueError('it is empty; {"version": 1, "workers": []} means no workers')
        return msgspec.convert(json.loads(text, object_pairs_hook=_tidied), _Listing, strict=False)
    except UnicodeError:
        raise ValueError("it is not UTF-8 or UTF-16; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON, or not yet whole. {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _tidied(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for written, value in pairs:
        if (key := written.strip().lower()) in fields:
            raise ValueError(f"{quoted(key)} stands twice in one object")
        fields[key] = value.strip() if isinstance(value, str) else value
    return {key: value for key, value in fields.items() if value not in (None, "")}


def _worker(record: dict[str, Any]) -> Found:
    for key in record:
        if key not in FIELDS:
            raise ValueError(f"unknown field {quoted(key)}{did_you_mean(key, FIELDS)}")
    if (role := str(record.get("worker_type", "regular")).lower()) not in get_args(Role):
        raise ValueError(f"worker_type is {quoted(role)}; choose from {', '.join(get_args(Role))}")
    spec = msgspec.convert(record | {"worker_type": role}, WorkerSpec, strict=False)
    url = parse_worker_url(spec.url)
    if url.rank is not None:
        raise ValueError("its url names a rank; list the server, and use --dp-aware")
    spec.url = str(url)
    return Found(str(record.get("id", spec.url)), spec)
