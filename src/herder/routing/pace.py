"""How fast a model's workers are, as learned from their replies."""

MEMORY = 0.98
"""What is left of an average's past after each new sample."""


class Ratio:
    """A moving ratio of sums, so that large samples count for more."""

    __slots__ = ("_above", "_below", "value")

    def __init__(self, above: float, below: float) -> None:
        self._above, self._below = above, below
        self.value = above / below

    def add(self, above: float, below: float = 1.0) -> None:
        if above > 0 and below > 0:
            self._above = self._above * MEMORY + above
            self._below = self._below * MEMORY + below
            self.value = self._above / self._below


class Pace:
    __slots__ = ("decode_secs", "prefill_rate", "tokens_per_word")

    def __init__(self) -> None:
        self.prefill_rate = Ratio(500, 0.1)
        """Uncached tokens a second."""
        self.decode_secs = Ratio(1, 1)
        """From a request's first output to its last."""
        self.tokens_per_word = Ratio(256, 256)
        """For each four bytes of a relayed request's text."""
