"""The clock that every step of the agent is given, so that tests can run them in virtual time."""

import time


class Clock:
    """The system's clocks. A replacement's `monotonic` must agree with the event loop's timers."""

    def monotonic(self) -> float:
        """Return the time for all that is measured within one process. Its names end in `_at`."""
        return time.monotonic()

    def time_ns(self) -> int:
        """Return the Unix time for all that is shown or stored. Its names end in `_ns`."""
        return time.time_ns()
