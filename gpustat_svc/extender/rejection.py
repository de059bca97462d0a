"""Why a node does not take a pod."""

from enum import IntEnum, auto
from typing import NamedTuple


class Until(IntEnum):
    """What could end a refusal, soonest first. Only the last two wake the scheduler."""

    ANY_MOMENT = auto()
    A_POD_LEAVES = auto()
    THE_POD_CHANGES = auto()


class Rejection(NamedTuple):
    """Its text follows a node's name, or the scheduler's "3 node(s)"."""

    summary: str  # The same on every node that has this reason.
    detail: str = ""
    until: Until = Until.ANY_MOMENT

    def __str__(self) -> str:
        return f"{self.summary} ({self.detail})" if self.detail else self.summary
