"""The workers of one attempt."""

from typing import Self

from herder.fleet.lease import Lease


class Plan:
    """With no `prefill`, `decode` serves the whole request. Leaving its scope releases every lease."""

    __slots__ = ("decode", "encode", "prefill")

    def __init__(self, decode: Lease) -> None:
        self.decode = decode
        self.prefill: Lease | None = None
        self.encode: list[Lease] = []
        """One for each media item, if encoders take part."""

    @property
    def leases(self) -> list[Lease]:
        return [*self.encode, self.prefill, self.decode] if self.prefill else [self.decode]

    def release(self) -> None:
        for lease in self.leases:
            lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
