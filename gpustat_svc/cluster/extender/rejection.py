"""The reason why a node does not admit a pod, and when to try the pod again."""

from enum import IntEnum, auto
from typing import NamedTuple


class RetryOn(IntEnum):
    """What should make the scheduler retry a rejected pod, from the soonest to the latest."""

    # The cause can end without any cluster event, so only a timed retry would notice.
    BACKOFF = auto()
    # Another pod must finish or be deleted. The scheduler sees that event by itself.
    POD_REMOVED = auto()
    # The rejected pod itself must be edited. The scheduler sees that event too.
    POD_UPDATED = auto()


class Rejection(NamedTuple):
    """Why a node does not admit a pod, worded to follow a node's name or "3 node(s)".

    The text has no commas, because the scheduler puts commas between reasons.
    """

    summary: str  # The same for every node with this cause, so that the scheduler can count them.
    detail: str = ""
    retry_on: RetryOn = RetryOn.BACKOFF

    def __str__(self) -> str:
        return f"{self.summary} ({self.detail})" if self.detail else self.summary
