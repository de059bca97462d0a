"""Exponential back-off between retries."""

import random


class Backoff:
    """A delay in seconds that doubles each time it is taken, up to a maximum."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._delay = first
        self._longest = longest

    def reset(self) -> None:
        self._delay = self._first

    def next(self) -> float:
        delay, self._delay = self._delay, min(2 * self._delay, self._longest)
        return delay

    def next_with_jitter(self) -> float:
        """Return up to half less, so that the clients of a restarted server do not come at once."""
        return self.next() * random.uniform(0.5, 1)
