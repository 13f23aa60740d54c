"""The flags that the operator gives an engine, as far as Herder must read them."""

from collections.abc import Iterator
from dataclasses import dataclass

from herder.core.errors import SetupError
from herder.settings.values import quoted


@dataclass(frozen=True)
class EngineFlags:
    words: tuple[str, ...] = ()

    def given(self, *spellings: str) -> str | None:
        """The first of these that was given, also in the dotted form `--flag.key`."""
        names = {name.partition(".")[0] for _, name in self._names()}
        return next((spelling for spelling in spellings if spelling in names), None)

    def value(self, *spellings: str) -> str | None:
        """The last one counts, as it does for the engine."""
        found = None
        for at, name in self._names():
            if name in spellings:
                _, joined, value = self.words[at].partition("=")
                found = value if joined else "".join(self.words[at + 1 : at + 2])
        return found

    def size(self, *spellings: str) -> int:
        text = self.value(*spellings)
        if text is None:
            return 1
        if not text.strip().isdecimal() or len(text) > 9 or int(text) < 1:
            raise SetupError(f"the engine's {spellings[0]} must be a whole number from 1, not {quoted(text)}")
        return int(text)

    def default(self, flag: str, *values: str) -> list[str]:
        """The flag, unless the operator has set it either way."""
        return [] if self.given(flag, f"--no-{flag[2:]}") else [flag, *values]

    def _names(self) -> Iterator[tuple[int, str]]:
        for at, word in enumerate(self.words):
            if word.startswith("-"):
                yield at, word.partition("=")[0].replace("_", "-")
