"""Says which events the user wants."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from gpustat_svc._base.errors import EventCode
from gpustat_svc.model.events import is_recovery, severity_of
from gpustat_svc.v1.events_pb2 import EVENT_KIND_HEALTH, EVENT_KIND_OUTAGE, Event


class EventSelection(NamedTuple):
    """The values of --since, --until, --severity and --devices."""

    since: datetime | None
    until: datetime | None
    least_severity: int
    devices: Sequence[str]


class SeverityFilter:
    """Passes one node's events of some severity, and how each trouble among them goes on and ends.

    The end of a trouble that began before the first event passes too, because an earlier run of
    the command may have told of it.
    """

    def __init__(self, least_severity: int) -> None:
        self._least_severity = least_severity
        # Whether each trouble that is still going on has passed, by its kind and its GPU's UUID.
        self._has_passed: dict[tuple[int, str], bool] = {}

    def passes(self, event: Event) -> bool:
        """Return whether to show the node's next event."""
        matters = severity_of(event) >= self._least_severity
        if event.kind not in (EVENT_KIND_HEALTH, EVENT_KIND_OUTAGE):
            return matters
        trouble = event.kind, event.uuid
        passes = matters or self._has_passed.get(trouble, is_recovery(event))
        if not is_recovery(event):
            self._has_passed[trouble] = passes
        elif event.code != EventCode.FAULTS_CLEARED:  # Other faults may remain after that one.
            self._has_passed.pop(trouble, None)
        return passes
