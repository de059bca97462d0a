"""Why a node does not take a pod."""

from enum import IntEnum, auto
from typing import NamedTuple


class RetryOn(IntEnum):
    """What could end a refusal, soonest first. Only the last two wake the scheduler."""

    BACKOFF = auto()
    POD_REMOVED = auto()
    POD_UPDATED = auto()


class Rejection(NamedTuple):
    """Its text follows a node's name, or the scheduler's "3 node(s)"."""

    summary: str  # The same on every node that has this reason.
    detail: str = ""
    retry_on: RetryOn = RetryOn.BACKOFF

    def __str__(self) -> str:
        return f"{self.summary} ({self.detail})" if self.detail else self.summary
