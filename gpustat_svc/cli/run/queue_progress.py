"""Says in one short line why a job is waiting in the queue."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from gpustat_client import Client, GpuStatsError
from gpustat_svc._base.errors import ConditionCode, VerdictCode
from gpustat_svc._base.text import format_mib, short_list
from gpustat_svc.cli.run.job_view import lineage
from gpustat_svc.cli.run.notices import format_indices, notify
from gpustat_svc.cli.run.outages import driver_state
from gpustat_svc.v1.capacity_pb2 import Verdict, Waiting
from gpustat_svc.v1.snapshot_pb2 import Condition

MAX_CAUSES = 3
MAX_CAUSE_LENGTH = 80
# The command cannot start during this call, so it is given up soon.
SNAPSHOT_SECONDS = 2.0

# These words follow "is" or "are".
_CAUSES: dict[str, str] = {
    VerdictCode.BUSY: "in use",
    VerdictCode.UNHEALTHY: "unhealthy",
    VerdictCode.PROHIBITED: "in the compute mode Prohibited",
    VerdictCode.NO_READING: "unreadable",
    VerdictCode.FILTERED: "filtered out",
    VerdictCode.USE_UNKNOWN: "possibly in use",
    VerdictCode.QUEUED: "kept for an earlier waiter",
    VerdictCode.RECOVERING: "kept for earlier holders to reclaim",
}
# The job is not waiting for a device that it could never have.
_HOPELESS = (VerdictCode.TOO_SMALL, VerdictCode.MEMORY_UNKNOWN, VerdictCode.MIG_ENABLED)
# For these, only a snapshot has the cause.
_FAULTY = (VerdictCode.UNHEALTHY, VerdictCode.NO_READING)


class QueueProgress:
    """Prints why `run` is waiting, whenever its queue position or a verdict's code changes."""

    def __init__(self, job_name: str, connect: Callable[[float], Client]) -> None:
        self._job_name = job_name
        self._connect = connect
        self._last_state: object = None
        self._faulty: list[tuple[int, str]] = []
        # These two are from the last time that the list above changed.
        self._conditions: Mapping[int, Sequence[Condition]] = {}
        self._outage_code: str | None = None

    def show(self, waiting: Waiting) -> None:
        state = (waiting.position, [verdict.code for verdict in waiting.verdicts])
        if state == self._last_state:
            return
        self._last_state = state
        faulty = [(v.index, v.code) for v in waiting.verdicts if v.code in _FAULTY]
        if faulty != self._faulty:
            self._faulty, self._conditions, self._outage_code = faulty, {}, None
            if faulty:
                self._read_health()
        if self._outage_code:
            causes = f"The driver {driver_state(self._outage_code)}."
        else:
            causes = describe_causes(waiting.verdicts, self._conditions)
        # The default name of a holder ends with its PID in parentheses.
        reasons = " ".join(verdict.message for verdict in waiting.verdicts)
        if any(f" ({pid})" in reasons for pid in lineage(os.getppid())):
            causes += " A process that started this `run` holds a lease in its way."
        notify(f"{self._job_name} is waiting, number {waiting.position} in the queue. {causes}")

    def _read_health(self) -> None:
        try:
            with self._connect(SNAPSHOT_SECONDS) as client:
                gpus = client.snapshot(fields="health").gpus
        except GpuStatsError as error:
            self._outage_code = error.code
        else:
            self._conditions = {gpu.index: gpu.health.conditions for gpu in gpus}


def describe_causes(
    verdicts: Sequence[Verdict], conditions: Mapping[int, Sequence[Condition]]
) -> str:
    """Return a sentence for each cause, with its devices. `conditions` are by GPU index."""
    refusals = [verdict for verdict in verdicts if not verdict.fits]
    refusals = [verdict for verdict in refusals if verdict.code not in _HOPELESS] or refusals
    if len(refusals) == 1 and refusals[0].code not in _FAULTY:
        return refusals[0].message  # It also says who is in the way.
    by_cause = defaultdict(list)
    for verdict in refusals:
        by_cause[_cause(verdict, conditions.get(verdict.index, ()))].append(verdict)
    groups = sorted(by_cause.items(), key=lambda item: -len(item[1]))
    sentences = [f"{_subject(group)} {cause}{_room(group)}." for cause, group in groups]
    more = ["`gpustat-svc fit` lists the rest."] if sentences[MAX_CAUSES:] else []
    return " ".join(sentences[:MAX_CAUSES] + more)


def _cause(verdict: Verdict, conditions: Sequence[Condition]) -> str:
    words = _CAUSES.get(verdict.code, f"unavailable ({verdict.code})")
    if verdict.code not in _FAULTY or not conditions:
        return words
    cordon = next((c.message for c in conditions if c.code == ConditionCode.CORDONED), None)
    if not cordon:
        return f"{words} ({short_list(condition.code for condition in conditions)})"
    words = cordon[0].lower() + cordon[1:].rstrip(".")
    return words if len(words) <= MAX_CAUSE_LENGTH else f"{words[:MAX_CAUSE_LENGTH]}.."


def _subject(verdicts: Sequence[Verdict]) -> str:
    """Return words such as "GPUs 0-3 are"."""
    gpus = format_indices(verdict.index for verdict in verdicts)
    if all(verdict.uuid.startswith("MIG-") for verdict in verdicts):
        return f"MIG devices of {gpus} are" if verdicts[1:] else f"A MIG device of {gpus} is"
    return f"{gpus} are" if verdicts[1:] else f"{gpus} is"


def _room(verdicts: Sequence[Verdict]) -> str:
    """Return words for the most memory that one of these busy devices has left, if it has any."""
    most = max(verdict.available_bytes for verdict in verdicts)
    is_busy = verdicts[0].code == VerdictCode.BUSY
    return f", with at most {format_mib(most)} available" if is_busy and most else ""
