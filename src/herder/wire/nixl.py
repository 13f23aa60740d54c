"""The little that Herder needs of NIXL: an agent over UCX, host memory, one-sided reads and notifications."""

import ctypes
import importlib
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PACKAGES = ("nixl_cu12", "nixl_cu13")
IDLE_WAKE_MICROSECONDS = 200_000
POLL_SECS = 0.0002


class NixlError(Exception):
    """NIXL is missing, or it failed."""


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _bindings() -> Any:
    """NIXL's Python class cannot let the progress thread sleep, which then spins on a core while idle."""
    for package in PACKAGES:
        try:
            return importlib.import_module(f"{package}._bindings")
        except ImportError:
            continue
    raise NixlError("NIXL is not installed; install herder[rdma]")


@contextmanager
def _doing(what: str) -> Iterator[None]:
    """NIXL's exceptions have no common base."""
    try:
        yield
    except NixlError:
        raise
    except Exception as error:
        raise NixlError(f"NIXL could not {what}: {error}") from None


class Agent:
    """For one thread at a time. Every method but `notifications` may block."""

    def __init__(self, name: str) -> None:
        self._nixl = nixl = _bindings()
        self._registered: dict[mmap.mmap, Any] = {}
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = IDLE_WAKE_MICROSECONDS
        config.useListenThread = False
        with _doing("start"):
            self._agent = nixl.nixlAgent(name, config)
            self._backends = [self._agent.createBackend("UCX", {})]

    def register(self, memory: mmap.mmap) -> None:
        region = self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(address_of(memory), len(memory), 0, "")])
        with _doing("register memory"):
            self._agent.registerMem(region, self._backends)
        self._registered[memory] = region

    def metadata(self) -> bytes:
        with _doing("describe its agent"):
            return bytes(self._agent.getLocalMD())

    def meet(self, metadata: bytes) -> str:
        """Returns the other agent's name."""
        with _doing("load the gateway's metadata"):
            name = self._agent.loadRemoteMD(metadata)
        return name.decode() if isinstance(name, bytes) else str(name)

    def read(self, peer: str, address: int, size: int, notification: bytes, timeout: float) -> memoryview:
        """After a failure the landing place stays registered, since the read may still be under way."""
        nixl, agent = self._nixl, self._agent
        landing = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.register(landing)
        local = nixl.nixlXferDList(nixl.DRAM_SEG, [(address_of(landing), size, 0)])
        deadline = time.monotonic() + timeout
        with _doing("read"):
            remote = nixl.nixlXferDList(nixl.DRAM_SEG, [(address, size, 0)])
            transfer = agent.createXferReq(nixl.NIXL_READ, local, remote, peer, notification, self._backends)
            try:
                status = agent.postXferReq(transfer)
                while status == nixl.NIXL_IN_PROG and time.monotonic() < deadline:
                    time.sleep(POLL_SECS)
                    status = agent.getXferStatus(transfer)
            finally:
                agent.releaseXferReq(transfer)
            if status != nixl.NIXL_SUCCESS:
                raise NixlError(f"the read did not end within {timeout:g} s")
            agent.deregisterMem(self._registered.pop(landing), self._backends)
        return memoryview(landing)

    def notifications(self) -> list[bytes]:
        with _doing("fetch notifications"):
            return [each for sent in self._agent.getNotifs({}, self._backends).values() for each in sent]

    def close(self) -> None:
        """The memory outlives the agent that could still reach it."""
        self._agent = None
        self._registered.clear()
