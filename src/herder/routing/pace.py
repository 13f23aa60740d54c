"""How fast a model's workers are, as learned from their replies."""

MEMORY = 0.98
"""What is left of an average's past after each new sample."""


class Ratio:
    """A moving ratio of sums, so that large samples count for more."""

    __slots__ = ("_above", "_below", "value")

    def __init__(self, above: float, below: float) -> None:
        self._above, self._below = above, below
        self.value = above / below

    def add(self, above: float, below: float) -> None:
        if above > 0 and below > 0:
            self._above = self._above * MEMORY + above
            self._below = self._below * MEMORY + below
            self.value = self._above / self._below


class Duration:
    """A mean duration, as the time spent by all over the number that ended (Little's law).

    A mean of the ended ones alone would be far too low at the start of a surge, when only short ones have.
    """

    __slots__ = ("_ended", "_open", "_since", "_spent")

    def __init__(self, guess: float) -> None:
        self._spent, self._ended = guess, 1.0
        self._open, self._since = 0, 0.0

    @property
    def value(self) -> float:
        return self._spent / self._ended

    def start(self, now: float) -> None:
        self._advance(now)
        self._open += 1

    def end(self, now: float) -> None:
        self._advance(now)
        self._open -= 1
        self._spent *= MEMORY
        self._ended = self._ended * MEMORY + 1

    def _advance(self, now: float) -> None:
        self._spent += self._open * (now - self._since)
        self._since = now


class Pace:
    __slots__ = ("decode_secs", "prefill_rate", "tokens_per_word")

    def __init__(self) -> None:
        self.prefill_rate = Ratio(500, 0.1)
        """Uncached tokens a second."""
        self.decode_secs = Duration(1)
        """From a request's first output to its last."""
        self.tokens_per_word = Ratio(256, 256)
        """For each four bytes of a relayed request's text."""
