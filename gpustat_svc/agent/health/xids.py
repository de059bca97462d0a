"""What each XID and SXid means, and what it takes to recover from it.

The groups follow the immediate actions in NVIDIA's catalogue:
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
That gives no action from 162 on, so those are grouped by their names in the driver's nverror.h.
"""

from collections.abc import Sequence

from gpustat_svc.agent import conditions
from gpustat_svc.v1.snapshot_pb2 import Condition

CODE_PREFIX, SWITCH_PREFIX = "XID_", "SXID_"

FELL_OFF_THE_BUS = 79
# The catalogue asks for a reset after this one, but a job that hangs can cause it too, and NVIDIA's
# device plugin ignores it: https://github.com/NVIDIA/k8s-device-plugin/blob/main/internal/rm/health.go
CONTEXT_SWITCH_TIMEOUT = 109
NVLINK_XIDS = range(144, 151)  # Only their lines in the kernel log say whether they are fatal.
RECOVERY_ACTION_CHANGED = 154
SMOOTHING_RESUMED, SMOOTHING_STOPPED = 162, 163
# The driver sends its notice of unavailability with these. See osinit.c and kernel_gsp.c in
# https://github.com/NVIDIA/open-gpu-kernel-modules
WITH_UNAVAILABLE_NOTICE = (79, 110, 119, 175)
# These SXids stop the whole fabric. Other fatal ones concern the users of one port. See
# components/accelerator/nvidia/sxid in https://github.com/leptonai/gpud
STOP_THE_FABRIC = frozenset({10003, 12020, 22003, 22011, *range(23001, 23018)})

_NEED_REBOOT = {
    FELL_OFF_THE_BUS: "the GPU fell off the bus",
    151: "the rotation of encryption keys failed",
    167: "a fatal timeout on the PCIe bus",
}
_NEED_RESET = {
    46: "work on the GPU timed out",
    48: "an uncorrectable memory error",
    62: "the GPU's microcontroller halted",
    64: "a memory row could not be replaced",
    74: "an NVLink error",
    95: "an uncontained memory error",
    110: "a hardware security fault",
    119: "the GPU's firmware timed out",
    120: "the GPU's firmware failed",
    136: "a link failed to train",
    140: "a memory error that ECC did not recover from",
    143: "the GPU failed to start",
    155: "an NVLink fault that software raised",
    156: "a hardware unit was retired",
    158: "a fatal timeout inside the GPU",
    169: "the GPU's security controller halted",
    173: "the chip-to-chip link failed",
    175: "the memory subsystem failed",
}
_OTHER_ENGINES = (60, 70, 71, 72, 75, 76, 77, *range(82, 87), 88, 89, *range(96, 106), 139)
_APPLICATIONS_OWN = {
    8: "an application's work stalled",
    13: "an application caused a compute or graphics exception",
    31: "an application accessed an invalid GPU memory address",
    68: "a video decoder fault",
    69: "an application sent an invalid graphics command",
    80: "data arrived corrupted at the GPU",
    94: "a contained memory error",
    CONTEXT_SWITCH_TIMEOUT: "a context switch timed out",
    174: "a process was killed without notice",
    **dict.fromkeys((11, 25, 32), "an application sent an invalid command stream"),
    **dict.fromkeys((39, 40, 41), "a copy engine fault"),
    **dict.fromkeys((*_OTHER_ENGINES, *range(126, 136)), "a fault in one of the GPU's engines"),
}
_IGNORED = {
    43: "an application was stopped after a fault of its own",
    44: "a fault during a context switch",
    45: "an application's work was cancelled, as when it is killed",
    63: "a memory row was marked for replacement",
    92: "too many corrected memory errors",
    93: "the InfoROM was written too often",
    121: "a corrected error on the chip-to-chip link",
    137: "an access over NVLink was refused",
    RECOVERY_ACTION_CHANGED: "the driver's recovery action changed",
    157: "a hardware unit could not be retired",
    160: "a memory channel was retired",
    161: "a memory channel could not be retired",
    SMOOTHING_RESUMED: "power smoothing has resumed",
    176: "corrected errors on the PCIe bus",
    **dict.fromkeys((37, 38), "a complaint from the GPU's firmware"),
    **dict.fromkeys((66, 67), "an invalid access by the driver"),
    **dict.fromkeys((14, 106, 107, 108, 141, 152, 153), "a notice that needs no action"),
}
_NEED_ATTENTION = {
    54: "a power cable is not connected",
    78: "a vGPU failed to start",
    142: "a video encoder fault",
    159: "an error on the coherent link to the CPU",
    SMOOTHING_STOPPED: "power smoothing has stopped",
    164: "the power smoothing circuit is nearly worn out",
    165: "the power smoothing circuit is worn out",
    168: "errors have reduced the usable memory",
    **dict.fromkeys(NVLINK_XIDS, "an NVLink error"),
    **dict.fromkeys((166, 170), "a fault on an encrypted NVLink"),
    **dict.fromkeys((171, 172), "details of an uncorrectable memory error"),
}

FATAL_IN_CATALOGUE = frozenset(_NEED_REBOOT | _NEED_RESET)
# This is the default of --fatal-xids. It stands for the whole catalogue, later XIDs included.
FATAL_XIDS = tuple(sorted(xid for xid in FATAL_IN_CATALOGUE if xid < SMOOTHING_RESUMED))
# These change no GPU's health, unless --fatal-xids lists them.
HARMLESS_XIDS = frozenset(_APPLICATIONS_OWN | _IGNORED)
_MEANINGS = _NEED_REBOOT | _NEED_RESET | _APPLICATIONS_OWN | _IGNORED | _NEED_ATTENTION

_TEST_IT = "test the GPU with `dcgmi diag -r 3`"
_UNLISTED = f"Run the affected program again. If it recurs, reset the GPU and {_TEST_IT}."
# These are the remedies while an XID is not fatal. Later entries replace earlier ones.
_REMEDIES = {
    **dict.fromkeys(_NEED_REBOOT, conditions.REBOOT),
    **dict.fromkeys(_NEED_RESET, conditions.RESET_WHEN_IDLE),
    **dict.fromkeys(_APPLICATIONS_OWN, f"Run the program again. If others fail too, {_TEST_IT}."),
    **dict.fromkeys(_IGNORED, "The GPU needs nothing, unless it has a condition too."),
    13: "Look for bad indexing with Compute Sanitizer. If other programs fail too, test the GPU.",
    31: "Look for a bad pointer with Compute Sanitizer. If only this GPU fails, test it.",
    43: "Fix the program that was stopped, and run it again. The GPU needs nothing.",
    45: "Act on the XID before this one. If there is none, the job was probably killed.",
    54: "Power the node off, and reseat the card's power cables.",
    78: "Check that the guest's driver matches the host's vGPU manager.",
    94: "Restart the affected program. If a row remap is pending, reset the GPU when it is idle.",
    SMOOTHING_STOPPED: "Check the cooling and the power supply. XID 162 follows when it is over.",
    **dict.fromkeys((164, 165), "The GPU still works. Ask its vendor about a replacement."),
    **dict.fromkeys((168, 171, 172), conditions.RESET_WHEN_IDLE),
    **dict.fromkeys(
        NVLINK_XIDS,
        "If its line in the kernel log says Fatal, reset the GPU. Otherwise do nothing.",
    ),
}


def meaning(xid: int) -> str:
    return _MEANINGS.get(xid, "an uncommon error")


def number_in(code: str, prefix: str = CODE_PREFIX) -> int | None:
    """Return the number in a code such as XID_79, or None if it is another kind of code."""
    digits = code.removeprefix(prefix)
    return int(digits) if digits.isdecimal() else None


def condition(xid: int, *, fatal: bool) -> Condition:
    remedy = _REMEDIES.get(xid, _UNLISTED)
    if fatal and xid in _NEED_REBOOT:
        remedy += f" {conditions.THEN_CLEAR}"
    elif fatal:
        remedy = conditions.RESET_THEN_CLEAR
    message = f"The driver reported XID {xid}: {meaning(xid)}."
    return conditions.condition(f"{CODE_PREFIX}{xid}", message, remedy)


def switch_condition(sxid: int, addresses: Sequence[str], *, fatal: bool) -> Condition:
    """Return the condition for an SXid of the NVSwitches at these PCI addresses."""
    bus_ids = [f"{address}.0" for address in addresses]
    effect, remedy = "which is not fatal", "Nothing needs doing, unless a fatal one follows."
    if fatal:
        stops = "the whole fabric" if sxid in STOP_THE_FABRIC else "the jobs that use one port"
        effect = f"which stops {stops}"
        remedy = (
            "Reboot the node. Or stop its jobs, reset all GPUs and NVSwitches, and run "
            f"`gpustat-svc clear-faults {' '.join(bus_ids)}`."
        )
    message = f"The NVSwitch at {' and '.join(bus_ids)} reported SXid {sxid}, {effect}."
    return conditions.condition(f"{SWITCH_PREFIX}{sxid}", message, remedy)
