"""The prompts that a worker has yet to read."""


class Backlog:
    __slots__ = ("_oldest", "_queue", "_since", "_tokens")

    def __init__(self) -> None:
        self._queue: dict[object, tuple[float, bool]] = {}
        self._tokens = 0.0
        self._oldest = 0.0
        """The most that may be done already without our having heard."""
        self._since = 0.0

    def __len__(self) -> int:
        return len(self._queue)

    def tokens(self, now: float, rate: float) -> float:
        """The uncached tokens with no first output yet, less the estimated progress on them."""
        if not self._queue:
            return 0.0
        done = (now - self._since) * rate
        return self._tokens - (done if done < self._oldest else self._oldest)

    def add(self, request: object, tokens: float, streams: bool, now: float) -> None:
        """A request that does not stream says nothing until its whole reply is there."""
        if not self._queue:
            self._since, self._tokens = now, 0.0
        self._queue[request] = tokens, streams
        self._tokens += tokens
        self._find_oldest()

    def remove(self, request: object, now: float, rate: float) -> float:
        """Returns the seconds that the worker spent since it last finished a prompt."""
        tokens, streams = self._queue.pop(request)
        self._tokens -= tokens
        spent = now - self._since
        self._since = now if streams else min(self._since + tokens / rate, now)
        self._find_oldest()
        return spent

    def cancel(self, request: object) -> None:
        self._tokens -= self._queue.pop(request)[0]
        self._find_oldest()

    def _find_oldest(self) -> None:
        for tokens, streams in self._queue.values():
            self._oldest = tokens if streams else self._tokens
            break
