"""Where the two ends of a direct ZMQ connection meet. The gateway binds, and the engine connects."""

FIRST_PORT = 20_000
PORTS = 10_000
FNV_OFFSET = 0xCBF29CE484222325
FNV_PRIME = 0x100000001B3


def handshake_port(path: str) -> int:
    """The loopback port for the worker `ipc://PATH`, as SMG derives it. Two paths can share one."""
    digest = FNV_OFFSET
    for byte in path.encode():
        digest = (digest ^ byte) * FNV_PRIME % 2**64
    return FIRST_PORT + digest % PORTS


def handshake_address(path: str) -> str:
    return f"tcp://127.0.0.1:{handshake_port(path)}"


def socket_files(path: str) -> tuple[str, str]:
    """Of the requests, and of the outputs."""
    return f"{path}-in.sock", f"{path}-out.sock"


def engine_identity(index: int) -> bytes:
    return index.to_bytes(2, "little")
