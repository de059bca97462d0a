"""The health conditions of one GPU that only a source can see."""

from gpustat_svc.errors import ConditionCode
from gpustat_svc.v1.snapshot_pb2 import Condition

GPU_LOST = Condition(
    code=ConditionCode.GPU_LOST, message="The driver can no longer reach this GPU."
)
UNRESPONSIVE = Condition(
    code=ConditionCode.UNRESPONSIVE, message="Driver calls to this GPU do not return."
)
ACCESS_DENIED = Condition(
    code=ConditionCode.ACCESS_DENIED, message="This process may not open this GPU."
)
ROW_REMAP_FAILED = Condition(
    code=ConditionCode.ROW_REMAP_FAILED, message="A faulty memory row could not be replaced."
)
ROW_REMAP_PENDING = Condition(
    code=ConditionCode.ROW_REMAP_PENDING,
    message="A faulty memory row will be replaced at the next reset.",
)

RECOVERY_REQUIRED = ConditionCode.RECOVERY_REQUIRED
# Listed in `missing` when a call that would reveal a condition failed.
FIELD = "health.conditions"


def recovery_required(action: str) -> Condition:
    return Condition(code=RECOVERY_REQUIRED, message=f"The driver asks for {action}.")
