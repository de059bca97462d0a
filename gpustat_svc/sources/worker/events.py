"""XID events, heard on a thread of their own so that they arrive even while reads hang."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pynvml

from gpustat_svc.sources.worker.probe import Handle
from gpustat_svc.v1.snapshot_pb2 import Gpu

WAIT_MS = 500
# A wait can time out early or fail at once, and must not become a busy loop.
SHORTEST_WAIT = 0.05
_XID = pynvml.nvmlEventTypeXidCriticalError
_UNKNOWN_XID = 999


class XidWatch:
    def __init__(self, report: Callable[[Gpu], None]) -> None:
        self._report = report
        self._event_set: Handle | None = None
        self._creating = threading.Lock()
        self._uuids: dict[int | None, str] = {}  # By the handle's address, all that an event has.
        self._listening = False

    def register(self, handle: Handle, uuid: str) -> None:
        """Ask for this GPU's XIDs, or raise NVML's reason why not. Cheap once it has worked."""
        if self._uuids.get(_address(handle)) == uuid:
            return
        if not pynvml.nvmlDeviceGetSupportedEventTypes(handle) & _XID:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        with self._creating:
            if self._event_set is None:
                self._event_set = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, _XID, self._event_set)
        self._uuids[_address(handle)] = uuid

    def listen(self) -> None:
        """Start to pass events on. Those since registration are queued in the driver."""
        if self._uuids and not self._listening:
            self._listening = True
            threading.Thread(target=self._run, name="xids", daemon=True).start()

    def _run(self) -> None:
        with suppress(ConnectionError):  # The server has hung up.
            while True:
                self._pass_on_next()

    def _pass_on_next(self) -> None:
        began = time.monotonic()
        try:
            event = pynvml.nvmlEventSetWait_v2(self._event_set, WAIT_MS)
        except pynvml.NVMLError:
            time.sleep(max(0, began + SHORTEST_WAIT - time.monotonic()))
            return
        if event.eventType & _XID and (uuid := self._uuids.get(_address(event.device))):
            gpu = Gpu(uuid=uuid)
            code = event.eventData if event.eventData < 1 << 31 else _UNKNOWN_XID
            gpu.health.recent_xids.add(code=code).event_time.FromNanoseconds(time.time_ns())
            self._report(gpu)


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
