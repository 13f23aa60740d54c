from herder.fleet.breaker import Breaker, BreakerState
from herder.settings.gateway import HealthSettings


class Timed(Breaker):
    def __init__(self, **settings):
        self.now = 1000.0
        super().__init__(HealthSettings(**settings), lambda before, after: None, lambda: self.now)

    def seconds_open(self):
        for seconds in range(1, 100):
            self.now += 1
            self.probe_passed()
            if self.state is BreakerState.HALF_OPEN:
                return seconds
        return None


def test_only_recent_failures_in_a_row_open_it():
    breaker = Timed(cb_failure_threshold=2, cb_window_duration_secs=10)

    breaker.failed()
    breaker.succeeded()
    breaker.failed()
    breaker.now += 11
    breaker.failed()
    assert breaker.state is BreakerState.CLOSED
    breaker.failed()
    assert breaker.state is BreakerState.OPEN


def test_the_pause_doubles_up_to_the_limit_and_good_requests_reset_it():
    breaker = Timed(cb_failure_threshold=1, cb_success_threshold=2, cb_timeout_duration_secs=5)
    pauses = []

    for _ in range(5):
        breaker.failed()
        pauses.append(breaker.seconds_open())
    breaker.succeeded()
    assert breaker.state is BreakerState.HALF_OPEN
    breaker.succeeded()
    breaker.failed()

    assert [*pauses, breaker.seconds_open()] == [1, 2, 4, 5, 5, 1]


def test_a_restart_ends_the_pause():
    breaker = Timed(cb_failure_threshold=1)
    breaker.failed()

    breaker.worker_returned()

    assert breaker.state is BreakerState.HALF_OPEN
