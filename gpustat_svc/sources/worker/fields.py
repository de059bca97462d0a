"""The figures that NVML has only as "field values". One call fetches them all."""

from typing import Any

import pynvml

from gpustat_svc.sources.worker.probe import Handle, within

MEMORY_TEMPERATURE = 82
NVLINK_KIB_SENT = 138
NVLINK_KIB_RECEIVED = 139
RECOVERY_ACTION = 230

_ALL_LINKS = 0xFFFFFFFF
_SCOPES = {
    MEMORY_TEMPERATURE: 0,
    NVLINK_KIB_SENT: _ALL_LINKS,
    NVLINK_KIB_RECEIVED: _ALL_LINKS,
    RECOVERY_ACTION: 0,
}
# The member of nvmlValue_t for each nvmlValueType_t.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Fields:
    """For one read of one GPU. The call is made when the first value is wanted."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._answers: dict[int, Any] = {}

    def get(self, field_id: int, low: int, high: int) -> int:
        if not self._answers:
            answers = pynvml.nvmlDeviceGetFieldValues(self._handle, list(_SCOPES.items()))
            self._answers = dict(zip(_SCOPES, answers, strict=True))
        answer = self._answers[field_id]
        if answer.nvmlReturn == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # The field is too new.
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if answer.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(answer.nvmlReturn)
        member = _VALUE_MEMBERS[within(answer.valueType, 0, len(_VALUE_MEMBERS) - 1)]
        return int(within(getattr(answer.value, member), low, high))
