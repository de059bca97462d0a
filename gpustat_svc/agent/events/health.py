"""Records the changes of each GPU's health, of the node's faults, and of the driver's outages."""

from collections.abc import Sequence, Set

from gpustat_svc._base.errors import Code, ConditionCode, EventCode
from gpustat_svc.agent.events.messages import new_event, set_duration
from gpustat_svc.agent.events.open_events import OpenEvents, Topic
from gpustat_svc.agent.health import rules, xids
from gpustat_svc.agent.snapshots.publication import HEALTHY, HealthSummary, Publication
from gpustat_svc.agent.store.store import StateStore
from gpustat_svc.model.devices import is_late
from gpustat_svc.v1 import events_pb2 as pb
from gpustat_svc.v1.finding_pb2 import SEVERITY_INFO, SEVERITY_WARNING, Finding
from gpustat_svc.v1.snapshot_pb2 import HEALTH_STATE_UNHEALTHY, Condition, Gpu, HealthState


class HealthRecorder:
    """Stores an event whenever the state differs from the last one that any server has stored.

    Servers that share a directory can differ about the node, so each `view` has a state of its own.
    """

    def __init__(
        self, store: StateStore, open_events: OpenEvents, hostname: str, view: str
    ) -> None:
        self.node_messages: set[str] = set()  # All that it has said of the node's faults.
        self._store = store
        self._open = open_events
        self._outage = Topic(hostname, "outage", view)
        self._node_fault = Topic(hostname, f"node fault {view}")
        self._unidentified = Topic(hostname, f"unidentified GPU {view}")
        self._outage_began_at: float | None = None  # None if it began under an earlier server.
        self._node_faults: dict[str, str] | None = None  # The message of each, by its code.
        self._summaries: dict[str, HealthSummary] = {}  # By UUID.

    def record(self, publication: Publication, *, is_starting: bool) -> None:
        """Record the changes. While it `is_starting`, a GPU's earlier faults may be awaited."""
        self._record_outage(publication.header.error)
        if publication.header.conditions or self._node_faults != {}:
            self._record_node_faults(publication.header.conditions, publication.error_code)
        # In an outage every GPU's health is unknown, and one event about the outage says enough.
        for gpu in () if publication.error_code else publication.gpus:
            summary = publication.health_summaries[gpu.index]
            if not gpu.uuid:
                self._record_unidentified(gpu, publication.gpus)
            elif summary == self._summaries.get(gpu.uuid) or is_late(gpu):
                continue
            elif not (is_starting and ConditionCode.FAULTS_UNKNOWN in summary[1]):
                self._summaries[gpu.uuid] = summary
                self._record_health(gpu, summary)

    def _record_outage(self, error: Finding) -> None:
        earlier, clock = self._open.get(self._outage), self._store.clock
        # A slow start of NVML does not show yet whether an earlier server's outage is over.
        is_undecided = (
            earlier and self._outage_began_at is None and error.code == Code.NVML_STARTING
        )
        if error.code == (earlier.code if earlier else "") or is_undecided:
            return
        if error.code:
            event = new_event(None, pb.EVENT_KIND_OUTAGE, error.code, error.message, error.fix)
            began_ns = earlier.event_time.ToNanoseconds() if earlier else clock.time_ns()
            self._open.put(self._outage, ongoing := pb.Event(code=error.code))
            ongoing.event_time.FromNanoseconds(began_ns)
            self._outage_began_at = self._outage_began_at if earlier else clock.monotonic()
        else:
            assert earlier
            message = "The driver can be read again."
            event = new_event(None, pb.EVENT_KIND_OUTAGE, EventCode.DRIVER_RECOVERED, message)
            if self._outage_began_at is None:
                set_duration(event, (clock.time_ns() - earlier.event_time.ToNanoseconds()) / 1e9)
            else:
                set_duration(event, clock.monotonic() - self._outage_began_at)
            self._open.delete(self._outage)
        self._store.add_event(event)

    def _record_unidentified(self, gpu: Gpu, all_gpus: Sequence[Gpu]) -> None:
        """Record a GPU that failed before it gave its UUID, as an event of the node."""
        if gpu.health.state != HEALTH_STATE_UNHEALTHY:
            return
        event, topic = _health_event(gpu), self._unidentified._replace(subject=str(gpu.index))
        event.message = f"GPU {gpu.index} cannot be identified. {event.message}"
        self.node_messages.add(event.message)
        if not self._open.get(topic):
            codes = " ".join(condition.code for condition in gpu.health.conditions)
            self._open.put(topic, pb.Event(code=event.code, message=codes))
            if not self._was_unhealthy(gpu.index, {each.uuid for each in all_gpus}):
                self._store.add_event(event)

    def _was_unhealthy(self, index: int, listed: Set[str]) -> bool:
        """Return whether the GPU that last had an index is already known to be out of service."""
        place = (self._unidentified.device, index)
        known = (k for k in self._store.records.gpus.values() if (k.hostname, k.gpu_index) == place)
        states = (self._open.get(Topic(k.uuid, "health")) for k in known if k.uuid not in listed)
        return any(
            state and state.code == "UNHEALTHY" and state.message != ConditionCode.CORDONED
            for state in states
        )

    def _record_health(self, gpu: Gpu, summary: HealthSummary) -> None:
        topic, codes = Topic(gpu.uuid, "health"), set(summary[1])
        unidentified = self._unidentified._replace(subject=str(gpu.index))
        if without_uuid := self._open.get(unidentified):
            self._open.delete(unidentified)
            self._open.put(topic, self._open.get(topic) or without_uuid)
        earlier = self._open.get(topic) or pb.Event(code="HEALTHY")
        earlier_codes = set(earlier.message.split())
        event = _health_event(gpu)
        if (event.code, codes) == (earlier.code, earlier_codes):
            return
        if codes ^ earlier_codes == {ConditionCode.CORDONED}:
            event.severity = SEVERITY_INFO
        elif ConditionCode.CORDONED in codes and not self._stops_work(gpu, codes):
            event.severity = min(event.severity, SEVERITY_WARNING)
        self._store.add_event(event)
        if summary == HEALTHY:
            self._open.delete(topic)
        else:
            self._open.put(topic, pb.Event(code=event.code, message=" ".join(summary[1])))

    def _stops_work(self, gpu: Gpu, codes: Set[str]) -> bool:
        """Return whether a GPU would be unhealthy without its cordon."""
        fatal = {
            code
            for code in self._store.records.faults(gpu.uuid)
            if code.startswith(xids.CODE_PREFIX)
        }
        fatal |= {code for code in codes if code.startswith(xids.SWITCH_PREFIX)}
        return bool(codes & (fatal | rules.UNHEALTHY - {ConditionCode.CORDONED}))

    def _record_node_faults(self, faults: Sequence[Condition], outage: str) -> None:
        if (before := self._node_faults) is None:
            stored = self._open.named(self._node_fault.name).items()
            device = self._node_fault.device
            before = {t.subject: each.event.message for t, each in stored if t.device == device}
            self.node_messages.update(before.values())
        current = {fault.code: f"The node has a fault. {fault.message}" for fault in faults}
        for fault in (fault for fault in faults if current[fault.code] != before.get(fault.code)):
            event = self._record_of_node(fault.code, current[fault.code], fault.remedy)
            self._open.put(self._node_fault._replace(subject=fault.code), event)
        for code in [code for code in before if code not in current]:
            # A server that starts in an outage cannot tell yet whether a GPU is still missing.
            if outage and code == ConditionCode.GPU_MISSING:
                current[code] = before[code]
            else:
                self._record_of_node(EventCode.FAULTS_CLEARED, f"The node no longer has {code}.")
                self._open.delete(self._node_fault._replace(subject=code))
        self._node_faults = current

    def _record_of_node(self, code: str, message: str, remedy: str = "") -> pb.Event:
        self.node_messages.add(message)
        self._store.add_event(event := new_event(None, pb.EVENT_KIND_HEALTH, code, message, remedy))
        return event


def _health_event(gpu: Gpu) -> pb.Event:
    state = HealthState.Name(gpu.health.state).removeprefix("HEALTH_STATE_")
    causes = "".join(f" {c.code}: {c.message}" for c in gpu.health.conditions)
    remedy = " ".join(dict.fromkeys(c.remedy for c in gpu.health.conditions))
    message = f"The GPU's health is {state}.{causes}"
    return new_event(gpu, pb.EVENT_KIND_HEALTH, state, message, remedy)
