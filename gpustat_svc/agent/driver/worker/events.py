"""Receives XIDs from NVML, and its events for an unavailable GPU and a new recovery action."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pynvml

from gpustat_svc.agent.driver import wire
from gpustat_svc.agent.driver.worker.probe import Handle, address_of, unsupported

WAIT_TIMEOUT_MS = 2000
# nvml.h allows a wait to time out early, and it can fail at once. Neither must cause a busy loop.
MIN_WAIT_SECONDS = 0.05
_XID_EVENT = pynvml.nvmlEventTypeXidCriticalError
_UNAVAILABLE_EVENT = pynvml.nvmlEventTypeGpuUnavailableError
_RECOVERY_EVENT = pynvml.nvmlEventTypeGpuRecoveryAction
_UNKNOWN_XID = 999  # What nvml.h gives for an XID that it cannot name.


class EventListener:
    """Waits for XIDs on a thread of its own, so that they arrive even while reads hang.

    `send` gets the parts of a message for the server.
    """

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._event_set: Handle | None = None
        self._event_set_lock = threading.Lock()
        # An event names its GPU only by the handle, so UUIDs are kept by the handle's address.
        self._uuids: dict[bytes, str] = {}
        self._thread = threading.Thread(target=self._run, name="xids", daemon=True)

    def register(self, handle: Handle, uuid: str) -> None:
        """Subscribe to a GPU's XIDs, unless that is already done. Raises NVMLError."""
        if self._uuids.get(address_of(handle)) == uuid:
            return
        if not (supported := pynvml.nvmlDeviceGetSupportedEventTypes(handle)) & _XID_EVENT:
            raise unsupported()
        with self._event_set_lock:
            if self._event_set is None:
                self._event_set = pynvml.nvmlEventSetCreate()
        types = supported & (_XID_EVENT | _UNAVAILABLE_EVENT | _RECOVERY_EVENT)
        pynvml.nvmlDeviceRegisterEvents(handle, types, self._event_set)
        self._uuids[address_of(handle)] = uuid

    def start(self) -> None:
        """Start the thread once a GPU is registered. The driver queues events until then."""
        with self._event_set_lock:
            if self._uuids and not self._thread.ident:
                self._thread.start()

    def _run(self) -> None:
        with suppress(ConnectionError):  # The server has closed its socket.
            while True:
                self._forward_next_event()

    def _forward_next_event(self) -> None:
        began = time.monotonic()
        try:
            event = pynvml.nvmlEventSetWait_v2(self._event_set, WAIT_TIMEOUT_MS)
        except pynvml.NVMLError:
            time.sleep(max(0, began + MIN_WAIT_SECONDS - time.monotonic()))
            return
        if not (uuid := self._uuids.get(address_of(event.device))):
            return
        if event.eventType & _XID_EVENT:
            code = event.eventData if event.eventData < 1 << 31 else _UNKNOWN_XID
            self._send(wire.EVENT, uuid, code)
        if event.eventType & _UNAVAILABLE_EVENT:
            self._send(wire.EVENT, uuid, None)
        if event.eventType & _RECOVERY_EVENT:  # The event does not say what the new action is.
            self._send(wire.CHANGE)
