"""The conditions whose words depend on a fault or an event."""

from collections.abc import Mapping, Sequence

from gpustat_svc._base.errors import ConditionCode
from gpustat_svc.agent import conditions
from gpustat_svc.agent.driver.source import DriverEvent, DriverEventKind
from gpustat_svc.agent.health import xids
from gpustat_svc.agent.store.records import Cordon, Fault, KnownGpu
from gpustat_svc.v1.snapshot_pb2 import Condition, Xid

_CHECK_LINKS = f"Check them with `nvidia-smi nvlink --status`. {conditions.RESET_WHEN_IDLE}"


def since(start_ns: int, condition: Condition) -> Condition:
    dated = conditions.condition(condition.code, condition.message, condition.remedy)
    dated.start_time.FromNanoseconds(start_ns)
    return dated


def xid(code: int, time_ns: int) -> Xid:
    listed = Xid(code=code, message=xids.meaning(code))
    listed.event_time.FromNanoseconds(time_ns)
    return listed


def fault_code(event: DriverEvent) -> str:
    """Return the code of the fault that an event can begin."""
    if event.kind is DriverEventKind.GPU_FAILED:
        return ConditionCode.GPU_MISSING.value
    if event.xid is None:
        return ConditionCode.GPU_UNAVAILABLE.value
    prefix = xids.SWITCH_PREFIX if event.kind is DriverEventKind.SXID else xids.CODE_PREFIX
    return f"{prefix}{event.xid}"


def of_event(event: DriverEvent, *, fatal: bool) -> Condition:
    if event.xid is None:
        return conditions.GPU_UNAVAILABLE
    if event.kind is DriverEventKind.SXID:
        return xids.switch_condition(event.xid, [event.device], fatal=fatal)
    return xids.condition(event.xid, fatal=fatal)


def of_fault(fault: Fault) -> Condition:
    """Return the condition of a GPU's stored fault."""
    if fault.link_count:
        message = f"Some of the {fault.link_count} NVLinks that were up have gone down."
        return since(fault.start_ns, conditions.condition(fault.code, message, _CHECK_LINKS))
    number = xids.number_in(fault.code)
    fatal = conditions.GPU_UNAVAILABLE if number is None else xids.condition(number, fatal=True)
    return since(fault.start_ns, fatal)


def of_switch_faults(sxid: int, faults: Sequence[Fault]) -> Condition:
    condition = xids.switch_condition(sxid, [fault.address for fault in faults], fatal=True)
    return since(min(fault.start_ns for fault in faults), condition)


def of_cordon(cordon: Cordon) -> Condition:
    remedy = "To put it back into service, run `gpustat-svc uncordon`."
    condition = conditions.condition(ConditionCode.CORDONED, cordon.message, remedy)
    return since(cordon.time_ns, condition)


def fewer_links(expected_count: int, start_ns: int) -> Condition:
    message = (
        f"Fewer NVLinks are up than the {expected_count} that a GPU on this board should have."
    )
    return since(start_ns, conditions.condition(ConditionCode.NVLINK_DOWN, message, _CHECK_LINKS))


def missing_gpus(
    by_address: Mapping[str, KnownGpu | None], listed_count: int, expected_count: int | None
) -> Condition | None:
    """Return the condition GPU_MISSING, or None if no GPU is."""
    sentences = [
        f"NVML no longer lists {known.uuid} at {address}.0, which was GPU {known.gpu_index}."
        if known
        else f"NVML does not list the GPU at {address}.0, which the kernel says has failed."
        for address, known in by_address.items()
    ]
    remedy = (
        "Look for NVRM lines in the kernel log (dmesg), and check the card's power and seating."
    )
    if by_address:
        bus_ids = " ".join(f"{address}.0" for address in by_address)
        remedy += f" If it was removed on purpose, run `gpustat-svc clear-faults {bus_ids}`."
    if expected_count and listed_count < expected_count:
        sentences.append(
            f"NVML lists {listed_count} of the {expected_count} GPUs in --expect-gpus."
        )
    message = " ".join(sentences)
    return conditions.condition(ConditionCode.GPU_MISSING, message, remedy) if message else None


def faults_unknown(cause: str, remedy: str) -> Condition:
    message = f"Its earlier faults are not known. {cause}"
    return conditions.condition(ConditionCode.FAULTS_UNKNOWN, message, remedy)
