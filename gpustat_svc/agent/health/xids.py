"""What each XID means, and what it takes to recover from it.

The groups follow the immediate actions in NVIDIA's catalogue:
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
"""

from gpustat_svc.agent import conditions
from gpustat_svc.v1.snapshot_pb2 import Condition

CODE_PREFIX = "XID_"

_NEED_REBOOT = {
    79: "the GPU fell off the bus",
    151: "the rotation of encryption keys failed",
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
}
# The catalogue asks for a reset after this one, but a job that hangs can cause it too, and NVIDIA's
# device plugin ignores it: https://github.com/NVIDIA/k8s-device-plugin/blob/main/internal/rm/health.go
CONTEXT_SWITCH_TIMEOUT = 109
RECOVERY_ACTION_CHANGED = 154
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
    **dict.fromkeys((37, 38), "a complaint from the GPU's firmware"),
    **dict.fromkeys((66, 67), "an invalid access by the driver"),
    **dict.fromkeys((14, 106, 107, 108, 141, 152, 153), "a notice that needs no action"),
}
_NEED_ATTENTION = {
    54: "a power cable is not connected",
    78: "a vGPU failed to start",
    142: "a video encoder fault",
    159: "an error on the coherent link to the CPU",
    **dict.fromkeys(range(144, 151), "an NVLink error"),
    **dict.fromkeys((171, 172), "details of an uncorrectable memory error"),
}

FATAL_XIDS = tuple(sorted(_NEED_REBOOT | _NEED_RESET))
# These change no GPU's health, unless --fatal-xids lists them.
HARMLESS_XIDS = frozenset(_APPLICATIONS_OWN | _IGNORED)
_MEANINGS = _NEED_REBOOT | _NEED_RESET | _APPLICATIONS_OWN | _IGNORED | _NEED_ATTENTION


def meaning(xid: int) -> str:
    return _MEANINGS.get(xid, "an uncommon error")


def number_in(code: str) -> int | None:
    """Return the XID in a code such as XID_79, or None if it is another kind of code."""
    digits = code.removeprefix(CODE_PREFIX)
    return int(digits) if digits.isdecimal() else None


def condition(xid: int, *, fatal: bool) -> Condition:
    if fatal:
        recovery = conditions.REBOOT if xid in _NEED_REBOOT else conditions.RESET
        remedy = f"{recovery} If the fault is still listed then, run `gpustat-svc clear-faults`."
    else:
        remedy = "If it recurs, look it up in NVIDIA's XID catalogue."
    message = f"The driver reported XID {xid}: {meaning(xid)}."
    return conditions.condition(f"{CODE_PREFIX}{xid}", message, remedy)
