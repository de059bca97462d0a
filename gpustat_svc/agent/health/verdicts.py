"""Decides what starts and ends every fault. `judge` does no I/O, and is given the time.

A GPU has three kinds of conditions:

- Those that a reading shows (rules.py) last until a reading shows them to be gone. A query that
  fails shows nothing.
- An XID that is neither fatal nor harmless degrades it for ten minutes.
- A fatal XID is reported only once, so it is stored. It ends at a reboot, by `clear-faults`, or on
  evidence of a reset. That is three energy samples in a row below one from after the fault, or the
  driver withdrawing its request for a reset. Both count only in persistence mode, because an idle
  GPU is otherwise unloaded, which looks the same and mends nothing. A reset goes unseen if the
  counter has passed its old value while no server ran, or if an XID from such a time has no old
  value.

NVLinks are down if fewer are up than before, or than on the other GPUs of a board with NVSwitches.

The node has faults of its own. A fatal SXid lasts until a reboot or `clear-faults`. A GPU is
missing for as long as NVML leaves it out, if the host had it or the kernel says that it failed.

Until the stored faults and the kernel log have been read, no GPU is called healthy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from gpustat_svc._base.errors import Code, ConditionCode
from gpustat_svc.agent import conditions
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind, SampleTimes
from gpustat_svc.agent.driver.stalls import UNHEALTHY_AFTER_SECONDS
from gpustat_svc.agent.health import fabric, rules, wording, xids
from gpustat_svc.agent.health.history import (
    Degradation,
    Evidence,
    GpuHistory,
    HealthVerdict,
    Heard,
    News,
    NodeHistory,
    Policy,
    ResetWatch,
)
from gpustat_svc.agent.health.kernel_messages import pci_address
from gpustat_svc.agent.store.records import Fault, KnownGpu, Records, node_key
from gpustat_svc.model.devices import (
    MAKE_HEALTH_UNKNOWN,
    is_late,
    is_mig_parent,
    mig_query_failed,
    was_read,
)
from gpustat_svc.v1 import snapshot_pb2 as pb

DEGRADED_BY_XID_SECONDS = 600.0
# Repeats of an XID within this time are one event. They come from a storm, or from two workers.
REPEAT_WINDOW_SECONDS = 1.0
# NVML and the kernel log report the same XID within this time of each other.
OTHER_SOURCE_WINDOW_SECONDS = 10.0
# An XID whose line may yet call it harmless degrades the GPU only after this long.
WAIT_FOR_WORDS_SECONDS = 2.0
# XID 109 is the GPU's fault if the driver asks for a reset within this time of it.
RECOVERY_WINDOW_SECONDS = 60.0
LOW_SAMPLES_FOR_RESET = 3
# An energy counter that rises faster than this has given a wrong answer.
MAX_WATTS = 20_000
LINK_TRAINING_SECONDS = 10.0
_GONE_CODES = frozenset({"XID_79", ConditionCode.GPU_UNAVAILABLE})
_MIG_MODE = frozenset({"mig_mode"})

K = TypeVar("K")


def judge(policy: Policy, history: NodeHistory, evidence: Evidence) -> HealthVerdict:
    """Return the health of the GPUs and the node, and what to store. This updates `history`."""
    verdict = HealthVerdict(has_log=evidence.has_log)
    _judge_node(policy, history, evidence, verdict)
    shared = [c for c in verdict.node_conditions if _stops_the_fabric(c.code)]
    shared += [evidence.faults_unknown] if evidence.faults_unknown else []
    if evidence.reading.outage != Code.NVML_UNRESPONSIVE:
        history.stalled_at = None
    elif history.stalled_at is None:
        history.stalled_at = evidence.at
    stalled_for = 0 if history.stalled_at is None else evidence.at - history.stalled_at
    for gpu in evidence.gpus:
        case = _GpuCase(policy, history.gpus[gpu.uuid or gpu.index], evidence, verdict, gpu)
        for event in evidence.events.get(gpu.uuid, ()) if gpu.uuid else ():
            case.add_event(event)
        if evidence.is_new_reading:
            case.add_reading(is_hung=stalled_for >= UNHEALTHY_AFTER_SECONDS)
        verdict.health.append(case.close(shared))
    return verdict


def news_of(gpu: pb.Gpu | None, event: DriverEvent, *, is_fatal: bool) -> News:
    return News(gpu, event, wording.of_event(event, fatal=is_fatal), is_fatal)


def makes_unhealthy(policy: Policy, code: str) -> bool:
    """Return whether a condition makes a GPU unhealthy, provided that an XID's is a stored one."""
    if (xid := xids.number_in(code)) is None:
        return code in rules.UNHEALTHY or _stops_the_fabric(code)
    has_words = xid in xids.NVLINK_XIDS or xid == xids.RECOVERY_ACTION_CHANGED
    is_by_words = has_words and policy.goes_by_words
    return is_by_words or xid in policy.fatal_xids or xid == xids.CONTEXT_SWITCH_TIMEOUT


class _GpuCase:
    """One GPU during one call of `judge`. Its methods change `faults`, and `close` reports that."""

    def __init__(
        self,
        policy: Policy,
        history: GpuHistory,
        evidence: Evidence,
        verdict: HealthVerdict,
        gpu: pb.Gpu,
    ) -> None:
        self.policy, self.history, self.evidence, self.verdict = policy, history, evidence, verdict
        self.gpu = gpu
        self.stored = evidence.records.faults(gpu.uuid)
        self.faults = dict(self.stored)
        for fault in self.stored.values():
            watch = history.watches.get(fault.code)
            if _has_rebooted(policy, fault):
                self._end(fault.code, "the node has rebooted")
            elif not watch or watch.fault != fault:  # Another server has written it.
                history.watches[fault.code] = ResetWatch(fault, evidence.loaded_at)
        if history.is_new and not evidence.faults_unknown:
            history.is_new = False
            for fault in sorted(self.faults.values(), key=lambda fault: fault.time_ns):
                if (xid := xids.number_in(fault.code)) and xid not in history.heard:
                    history.recent_xids.append(wording.xid(xid, fault.time_ns))

    def add_event(self, event: DriverEvent) -> None:
        """Apply an XID, or the driver's notice that the GPU is unavailable."""
        history, xid = self.history, event.xid
        code = wording.fault_code(event)
        if xid is None:
            # A notice that comes with an XID is left to the policy for that XID.
            is_fatal = not any(self._was_heard(n, event) for n in xids.WITH_UNAVAILABLE_NOTICE)
        else:
            by_words = bool(event.is_fatal) and makes_unhealthy(self.policy, code)
            is_fatal = by_words or xid in self.policy.fatal_xids
        # A repeat is news after all if its fault has been cleared since.
        is_back = is_fatal and code not in self.faults and not event.is_fatal
        if not _is_repeat(history.heard, xid, event) or is_back:
            self.verdict.news.append(news_of(self.gpu, event, is_fatal=is_fatal))
            if xid is not None:
                history.recent_xids.append(wording.xid(xid, event.time_ns))
        elif event.log_line:
            self.verdict.repeats.append(news_of(self.gpu, event, is_fatal=is_fatal))
        if xid is not None:
            self._apply_xid(xid, event, is_fatal=is_fatal)
        if is_fatal:
            self._begin(code, event.time_ns)

    def _apply_xid(self, xid: int, event: DriverEvent, *, is_fatal: bool) -> None:
        """Apply what an XID does besides beginning a stored fault."""
        history, unavailable = self.history, self.faults.get(ConditionCode.GPU_UNAVAILABLE)
        notice = self._was_heard(None, event) if xid in xids.WITH_UNAVAILABLE_NOTICE else None
        if unavailable and notice and unavailable.start_ns == notice.time_ns:
            del self.faults[unavailable.code]  # The notice has only overtaken its XID.
        if xid == xids.RECOVERY_ACTION_CHANGED and event.is_fatal is False:
            self._end(wording.fault_code(event), "the driver no longer asks for a reset")
        elif xid == xids.SMOOTHING_RESUMED:
            history.degradations.pop(xids.SMOOTHING_STOPPED, None)
        elif xid == xids.CONTEXT_SWITCH_TIMEOUT and not is_fatal:
            history.context_timeout = event

        # NVML gives only the number, so the words of the same XID's line replace its report.
        earlier = history.degradations.get(xid)
        if event.is_fatal is not None:
            history.worded_at[xid] = event.at
            if earlier and abs(event.at - earlier.first.at) < OTHER_SOURCE_WINDOW_SECONDS:
                del history.degradations[xid]
        elif abs(event.at - history.worded_at.get(xid, math.inf)) < OTHER_SOURCE_WINDOW_SECONDS:
            return
        if not (is_fatal or event.is_fatal is False or xid in xids.HARMLESS_XIDS):
            awaits_words = self.evidence.has_log and xid in xids.NVLINK_XIDS and not event.log_line
            new = Degradation(event, event.at + awaits_words * WAIT_FOR_WORDS_SECONDS, 0)
            history.degradations.setdefault(xid, new).ends_at = event.at + DEGRADED_BY_XID_SECONDS

    def add_reading(self, *, is_hung: bool) -> None:
        gpu, history = self.gpu, self.history
        history.was_read = was_read(gpu)
        current = {condition.code: condition for condition in rules.conditions_of(gpu)}
        if is_hung and is_late(gpu):
            current[ConditionCode.UNRESPONSIVE] = conditions.UNRESPONSIVE
        if history.conditions:
            for code in self._unchecked(current) & history.conditions.keys():
                current.setdefault(code, history.conditions[code])
        history.conditions = _dated(current.values(), history.conditions, self.evidence.time_ns)
        if times := self.evidence.reading.freshness.sample_times.get(gpu.uuid):
            self._look_for_reset(times)
            self._check_context_timeout(times)
            self._check_links(times)
        history.is_after_outage = bool(self.evidence.reading.outage)

    def _unchecked(self, current: Mapping[str, pb.Condition]) -> set[ConditionCode]:
        """Return the conditions that this reading could not check. Any that were set stay set."""
        if self.history.was_read:
            return rules.unchecked_conditions(self.gpu)
        # A new reason why the GPU is unreachable replaces the old reason.
        is_unreachable = rules.UNREACHABLE.intersection(current)
        return rules.UNHEALTHY - rules.UNREACHABLE if is_unreachable else rules.UNHEALTHY

    def _look_for_reset(self, times: SampleTimes) -> None:
        gpu, history = self.gpu, self.history
        (before_at, before), at = history.energy, times["energy"]
        joules = gpu.power.energy_joules if gpu.power.HasField("energy_joules") else None
        history.energy, is_steady = (at, joules), False
        if before is not None and joules is not None:
            is_steady = 0 <= joules - before <= MAX_WATTS * (at - before_at + 1)
            history.energy_fell_at = at if joules < before else history.energy_fell_at
        for code in [code for code, fault in self.faults.items() if not fault.link_count]:
            watch = history.watches[code]
            if not gpu.persistence_mode:
                watch.low_count = 0
                if gpu.HasField("persistence_mode"):
                    self._update(code, energy_joules=None, awaits_reset=False)
                continue
            if at > max(before_at, watch.since_at):
                self._compare_energy(watch, joules, is_steady=is_steady)
            if times["recovery_action"] > watch.since_at and (watch.fault.energy_joules or 0) <= 0:
                self._compare_recovery_action(watch, times)

    def _compare_energy(self, watch: ResetWatch, joules: float | None, *, is_steady: bool) -> None:
        code, stored = watch.fault.code, watch.fault.energy_joules or 0
        is_low = joules is not None and joules < -stored  # See `Fault` for the sign.
        watch.low_count = watch.low_count + 1 if is_low else 0
        if joules is None or is_low:
            return
        if joules < stored:  # Version 0.2.0 stored it, perhaps without persistence mode.
            self._update(code, energy_joules=None, awaits_reset=False)
        elif is_steady or stored > 0:
            self._update(code, energy_joules=-(joules if is_steady else stored))

    def _compare_recovery_action(self, watch: ResetWatch, times: SampleTimes) -> None:
        gpu, code, awaits_reset = self.gpu, watch.fault.code, rules.awaits_reset(self.gpu)
        # The request for a reset can also be the error of any call, whose sample may be older.
        asked_at = times["recovery_action"] if gpu.errors.recovery_action else min(times.values())
        if watch.low_count >= LOW_SAMPLES_FOR_RESET and rules.asks_for_no_recovery(gpu):
            self._end(code, "the GPU's energy counter has restarted, so it was reset")
        elif watch.fault.awaits_reset and awaits_reset is False:
            self._end(code, "the driver no longer asks for a reset")
        elif awaits_reset and asked_at > watch.since_at:
            self._update(code, awaits_reset=True)

    def _check_context_timeout(self, times: SampleTimes) -> None:
        event = self.history.context_timeout
        if not event or not 0 <= times["recovery_action"] - event.at < RECOVERY_WINDOW_SECONDS:
            return
        if rules.awaits_reset(self.gpu):
            self.history.context_timeout = None
            self._begin(code := wording.fault_code(event), event.time_ns)
            self._update(code, awaits_reset=self.gpu.persistence_mode)

    def _check_links(self, times: SampleTimes) -> None:
        gpu, history, reading = self.gpu, self.history, self.evidence.reading
        history.is_mig = is_mig_parent(gpu)
        if not gpu.HasField("nvlink_up_count"):
            return
        count, fault = gpu.nvlink_up_count, self.faults.get(ConditionCode.NVLINK_DOWN)
        is_later = fault and times["nvlink_state"] > history.watches[fault.code].since_at
        if fault and is_later and count >= fault.link_count:
            self._end(fault.code, "the links are up again")
        if history.fewer_links and count >= history.fewer_links[0]:
            history.fewer_links = None
        # Cards with bridges may stand beside cards without, so only their own past counts.
        # A card without a bridge reports all links as down, so one that was never up is no fault.
        expected = reading.most_links[gpu.name] if fabric.is_on_switch_board(gpu) else 0
        has_fallen = count < (history.link_count or 0)
        if has_fallen or count < expected:
            if not self._are_links_to_blame(times):
                return
            if count < expected and not history.fewer_links:
                history.fewer_links = (expected, self.evidence.time_ns)
            is_training = times["nvlink_state"] < history.energy_fell_at + LINK_TRAINING_SECONDS
            if has_fallen and (is_training or fabric.is_registering(gpu.fabric)):
                return
            if has_fallen:
                code = ConditionCode.NVLINK_DOWN.value
                self._begin(code, self.evidence.time_ns, history.link_count or 0)
        history.link_count, history.links_low_at = count, None

    def _are_links_to_blame(self, times: SampleTimes) -> bool:
        """Return whether MIG is known not to be why too few links are up."""
        history, reading = self.history, self.evidence.reading
        # MIG on any GPU makes links read as down, so DCGM ignores them then too. See
        # DcgmHealthWatch.cpp in https://github.com/NVIDIA/DCGM
        if any(map(is_mig_parent, reading.gpus)):
            history.link_count, history.links_low_at = 0, None
            return False
        if any(mig_query_failed(gpu) for gpu in reading.gpus if gpu.HasField("nvlink_up_count")):
            return False
        # All samples are new in a first reading, and in the first after an outage.
        if history.link_count is None or history.is_after_outage:
            return True
        # Samples from before the links seemed to be down could lack what explains it.
        if history.links_low_at is None:
            history.links_low_at = reading.freshness.started_at
        is_current = min(times["nvlink_state"], times["fabric"]) >= history.links_low_at
        return is_current and not reading.freshness.older_than(history.links_low_at, _MIG_MODE)

    def close(self, shared: Iterable[pb.Condition]) -> pb.Health:
        """Report the changes to the stored faults, and return the GPU's health."""
        history, now = self.history, self.evidence.at
        _report_changes(self.stored, self.faults, self.verdict)
        found = dict(history.conditions)
        is_unhealthy = not rules.UNHEALTHY.isdisjoint(found)
        for fault in sorted(self.faults.values(), key=lambda fault: fault.start_ns):
            # An XID may be fatal only for another server, and MIG takes links down by design.
            is_fatal = makes_unhealthy(self.policy, fault.code)
            if is_fatal or (fault.link_count and not history.is_mig):
                found[fault.code], is_unhealthy = wording.of_fault(fault), is_unhealthy or is_fatal
        if history.fewer_links and not history.is_mig:
            found.setdefault(ConditionCode.NVLINK_DOWN, wording.fewer_links(*history.fewer_links))
        for xid, each in list(history.degradations.items()):
            if now >= each.ends_at:
                del history.degradations[xid]
                continue
            changes_at = each.begins_at if now < each.begins_at else each.ends_at
            self.verdict.changes_at = min(self.verdict.changes_at, changes_at)
            if now >= each.begins_at:
                degraded = wording.since(each.first.time_ns, xids.condition(xid, fatal=False))
                found.setdefault(degraded.code, degraded)
        if cordon := self.evidence.records.cordons.get(self.gpu.uuid):
            found[ConditionCode.CORDONED] = wording.of_cordon(cordon)
        found |= {condition.code: condition for condition in shared}
        if is_unhealthy or cordon or any(map(_stops_the_fabric, found)):
            state = pb.HEALTH_STATE_UNHEALTHY
        elif not (history.was_read and MAKE_HEALTH_UNKNOWN.isdisjoint(found)):
            state = pb.HEALTH_STATE_UNKNOWN
        else:
            state = pb.HEALTH_STATE_DEGRADED if found else pb.HEALTH_STATE_HEALTHY
        return pb.Health(state=state, conditions=found.values(), recent_xids=history.recent_xids)

    def _begin(self, code: str, time_ns: int, link_count: int = 0) -> None:
        """Store a fault. If it is there already, all evidence of a reset since then is void."""
        fault = Fault(self.gpu.uuid, time_ns, code, time_ns, self.policy.boot_id)
        if earlier := self.faults.get(code):
            link_count = max(link_count, earlier.link_count)
            fault = fault._replace(start_ns=earlier.start_ns)
        fault = self.faults[code] = fault._replace(link_count=link_count)
        self.history.watches[code] = ResetWatch(fault, self.evidence.at)

    def _update(self, code: str, **evidence: float | None) -> None:
        fault = self.faults[code] = self.faults[code]._replace(**evidence)  # type: ignore[arg-type]
        self.history.watches[code].fault = fault

    def _end(self, code: str, reason: str) -> None:
        if self.faults.pop(code, None):
            self.verdict.endings.append((self.gpu, f"{code} was cleared: {reason}."))

    def _was_heard(self, xid: int | None, near: DriverEvent) -> DriverEvent | None:
        heard = self.history.heard.get(xid)
        is_near = heard and abs(near.at - heard.event.at) < OTHER_SOURCE_WINDOW_SECONDS
        return heard.event if heard and is_near else None


def _judge_node(
    policy: Policy, history: NodeHistory, evidence: Evidence, verdict: HealthVerdict
) -> None:
    """Add the node's own faults to the verdict."""
    own = evidence.records.node_faults(policy.hostname, policy.boot_id)
    stored = {(fault.address, fault.code): fault for fault in own}
    faults = {key: fault for key, fault in stored.items() if not _has_rebooted(policy, fault)}

    def begin(address: str, code: str, time_ns: int) -> None:
        fault = Fault(node_key(policy.hostname, address), time_ns, code, time_ns, policy.boot_id)
        faults.setdefault((address, code), fault)

    events = evidence.events.get("", ())
    listed = {pci_address(gpu.pci_bus_id) for gpu in evidence.reading.gpus if events or faults}
    for event in events:
        if event.kind is DriverEventKind.GPU_FAILED:
            if event.device not in listed:
                begin(event.device, wording.fault_code(event), event.time_ns)
            continue
        if not _is_repeat(history.heard, (event.device, event.xid, event.is_fatal), event):
            verdict.news.append(news_of(None, event, is_fatal=bool(event.is_fatal)))
        if event.is_fatal:
            begin(event.device, wording.fault_code(event), event.time_ns)

    missing = history.conditions.get(ConditionCode.GPU_MISSING)  # An outage leaves this as it was.
    # Each is ended only once, because a server that cannot see that GPU would store it again.
    for address in listed - history.found_addresses:
        if faults.pop((address, ConditionCode.GPU_MISSING), None):
            history.found_addresses.add(address)
    if evidence.reading.outage in ("", Code.NO_GPUS, Code.NO_GPU_READABLE):
        failed = {address for address, code in faults if code == ConditionCode.GPU_MISSING}
        absent = dict(_missing_gpus(policy, evidence, failed - listed))
        for address in absent:
            begin(address, ConditionCode.GPU_MISSING.value, evidence.time_ns)
        missing = wording.missing_gpus(absent, evidence.reading.listed_count, policy.expect_gpus)

    _report_changes(stored, faults, verdict)
    switches: defaultdict[int, list[Fault]] = defaultdict(list)
    for _key, fault in sorted(faults.items()):
        if sxid := xids.number_in(fault.code, xids.SWITCH_PREFIX):
            switches[sxid].append(fault)
    history.conditions = _dated([missing] if missing else [], history.conditions, evidence.time_ns)
    verdict.node_conditions = [
        *history.conditions.values(),
        *(wording.of_switch_faults(sxid, found) for sxid, found in switches.items()),
    ]


def _missing_gpus(
    policy: Policy, evidence: Evidence, failed: set[str]
) -> Iterator[tuple[str, KnownGpu | None]]:
    """Yield the address of each GPU that NVML should list and does not, and what is known of it."""
    gpus, records = evidence.reading.gpus, evidence.records
    known = absent_gpus(policy, records, gpus)
    if not (nameless_count := sum(not (gpu.uuid and gpu.pci_bus_id) for gpu in gpus)):
        failed = failed | {at for at, gpu in known.items() if has_gone(policy, records, gpu.uuid)}
        suspects = known.keys() | failed
    else:
        # A listed GPU that cannot say which it is has a condition of its own. It is taken to be
        # among those that were listed last. If they are too many for that, all are named.
        last_boot = [gpu.boot_id for gpu in known.values()][-1:]
        recent = {at for at, gpu in known.items() if gpu.boot_id in last_boot}
        suspects = known.keys() | failed
        if len(suspects) <= nameless_count:
            return
        if len(recent) <= nameless_count:
            suspects -= recent
    # NVML numbers GPUs by address. The stored index may be that of a container with fewer GPUs.
    addresses = sorted({*known, *(pci_address(g.pci_bus_id) for g in gpus)}) if suspects else []
    for address in sorted(suspects):
        gpu = known.get(address)
        placed = gpu._replace(gpu_index=addresses.index(address)) if gpu else None
        if evidence.allocation.includes(address, placed, failed):
            yield address, gpu


def has_gone(policy: Policy, records: Records, uuid: str) -> bool:
    """Return whether a GPU has had a fault in this boot after which NVML may leave it out."""
    faults = records.faults(uuid).values()
    return any(fault.code in _GONE_CODES and not _has_rebooted(policy, fault) for fault in faults)


def absent_gpus(policy: Policy, records: Records, gpus: Sequence[pb.Gpu]) -> dict[str, KnownGpu]:
    """Return the GPUs that this host had and whose slots no listed GPU has taken, by address."""
    uuids = {gpu.uuid for gpu in gpus}
    if uuids.issuperset(records.gpus):
        return {}
    taken = {pci_address(gpu.pci_bus_id) for gpu in gpus}
    return {
        pci_address(known.pci_bus_id): known
        for known in sorted(records.gpus.values(), key=lambda known: known.time_ns)
        if known.pci_bus_id
        and (known.hostname == policy.hostname or _is_of_this_boot(policy, known))
        if known.uuid not in uuids and pci_address(known.pci_bus_id) not in taken
    }


def _is_of_this_boot(policy: Policy, known: KnownGpu) -> bool:
    return bool(policy.boot_id) and known.boot_id == policy.boot_id


def _has_rebooted(policy: Policy, fault: Fault) -> bool:
    return bool(fault.boot_id and policy.boot_id) and fault.boot_id != policy.boot_id


def _stops_the_fabric(code: str) -> bool:
    return xids.number_in(code, xids.SWITCH_PREFIX) in xids.STOP_THE_FABRIC


def _is_repeat(heard: dict[object, Heard], key: object, event: DriverEvent) -> bool:
    """Return whether an event repeats the last one with its key, and remember it if it does not."""
    source = event.log_line is not None
    if last := heard.get(key):
        window = REPEAT_WINDOW_SECONDS if source in last.sources else OTHER_SOURCE_WINDOW_SECONDS
        last.sources.add(source)
        if abs(event.at - last.event.at) < window:
            return True
    heard[key] = Heard(event, {source})
    return False


def _report_changes(
    before: Mapping[K, Fault], after: Mapping[K, Fault], verdict: HealthVerdict
) -> None:
    if before != after:
        pairs = ((before.get(key), after.get(key)) for key in {**before, **after})
        verdict.changes += [(old, new) for old, new in pairs if old != new]


def _dated(
    current: Iterable[pb.Condition], before: Mapping[str, pb.Condition], time_ns: int
) -> dict[str, pb.Condition]:
    """Return conditions by their codes, each with the time at which it began."""
    starts = {code: condition.start_time.ToNanoseconds() for code, condition in before.items()}
    return {c.code: wording.since(starts.get(c.code, time_ns), c) for c in current}
