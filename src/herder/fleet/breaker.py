"""Keeps requests away from a worker that fails them although it may pass its health checks."""

import enum
import time
from collections.abc import Callable

from herder.settings.gateway import HealthSettings

FIRST_PAUSE = 1.0


class BreakerState(enum.IntEnum):
    CLOSED = 0
    OPEN = 1
    HALF_OPEN = 2


class Breaker:
    """Stays open for a pause that doubles each time the worker fails its trial, or until it has restarted."""

    def __init__(
        self,
        settings: HealthSettings,
        moved: Callable[[BreakerState, BreakerState], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings
        self._moved = moved
        self._clock = clock
        self.state = BreakerState.CLOSED
        self._failures = 0
        self._successes = 0
        self._last_failure = 0.0
        self._pause = FIRST_PAUSE

    def succeeded(self) -> None:
        self._failures = 0
        if self.state is BreakerState.HALF_OPEN:
            self._successes += 1
            if self._successes >= self._settings.cb_success_threshold:
                self._pause = FIRST_PAUSE
                self._move(BreakerState.CLOSED)

    def failed(self) -> None:
        if self._settings.disable_circuit_breaker or self.state is BreakerState.OPEN:
            return
        now = self._clock()
        if now - self._last_failure > self._settings.cb_window_duration_secs:
            self._failures = 0
        self._failures += 1
        self._last_failure = now
        if self.state is BreakerState.HALF_OPEN:
            self._pause = min(self._pause * 2, self._settings.cb_timeout_duration_secs)
            self._move(BreakerState.OPEN)
        elif self._failures >= self._settings.cb_failure_threshold:
            self._move(BreakerState.OPEN)

    def probe_passed(self) -> None:
        pause = min(self._pause, self._settings.cb_timeout_duration_secs)
        if self.state is BreakerState.OPEN and self._clock() - self._last_failure >= pause:
            self._move(BreakerState.HALF_OPEN)

    def worker_returned(self) -> None:
        self._pause = FIRST_PAUSE
        self._failures = 0
        if self.state is BreakerState.OPEN:
            self._move(BreakerState.HALF_OPEN)

    def _move(self, state: BreakerState) -> None:
        before, self.state = self.state, state
        self._failures = self._successes = 0
        self._moved(before, state)
