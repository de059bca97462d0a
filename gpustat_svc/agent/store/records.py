"""The rows of the state database, other than events. Their fields are its columns.

Times are in nanoseconds since the epoch.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple


class Fault(NamedTuple):
    """A fault that the driver reports only once, such as a fatal XID, and that must be kept."""

    uuid: str  # The GPU's UUID, or for a fault of the node, the result of `node_key`.
    time_ns: int  # When it was last reported.
    code: str
    start_ns: int  # When it was first reported.
    # These three are compared with later readings, to tell whether the GPU has been reset.
    boot_id: str
    # A sample from after the fault, in persistence mode, is stored negated. That tells it from the
    # values of version 0.2.0, which stored any sample, in a format that has no column to spare.
    energy_joules: float | None = None
    awaits_reset: int = False
    link_count: int = 0  # For NVLINK_DOWN, the number of links that were up before.

    @property
    def address(self) -> str:
        """The PCI address of the missing GPU or the NVSwitch, for a fault of the node."""
        return self.uuid.partition("@")[0]


class Cordon(NamedTuple):
    """A person's decision that a GPU gets no new work."""

    uuid: str
    time_ns: int
    user: str
    reason: str

    @property
    def message(self) -> str:
        return f"Cordoned by {self.user}" + (
            f": {self.reason.rstrip('.')}." if self.reason else "."
        )


class KnownGpu(NamedTuple):
    """A GPU as a server last listed it, so that it can be named when the driver cannot do so."""

    uuid: str
    time_ns: int
    gpu_index: int
    pci_bus_id: str
    hostname: str
    boot_id: str


class LogCursor(NamedTuple):
    """The last line about a GPU that was read from the kernel log. It may have had none yet."""

    uuid: str  # As for a `Fault`. A cleared fault's cursor has its code and a space before that.
    time_ns: int
    boot_id: str
    sequence: int = -1
    line: str = ""


Record = Fault | Cordon | KnownGpu | LogCursor
Key = tuple[type[Record], str, str]


def node_key(hostname: str, address: str = "") -> str:
    """Return what stands for a UUID in the records of a node, or of a PCI address in it."""
    return f"{address}@{hostname}"


def key_of(record: Record) -> Key:
    return type(record), record.uuid, record.code if isinstance(record, Fault) else ""


class Operation(Enum):
    """What a `Change` does.

    UPDATE and DELETE apply only to a stored record with the same `time_ns`, so that they cannot
    undo what another process has written since.
    """

    PUT = auto()
    UPDATE = auto()
    DELETE = auto()


class Change(NamedTuple):
    """One write to the database."""

    operation: Operation
    record: Record

    def is_version_of(self, other: "Change") -> bool:
        return self.record.time_ns == other.record.time_ns


class Records:
    """All records at one moment, by GPU UUID. An instance is never changed."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.by_key = {key_of(record): record for record in records}
        values = self.by_key.values()
        self.cordons = {r.uuid: r for r in values if isinstance(r, Cordon)}
        self.gpus = {r.uuid: r for r in values if isinstance(r, KnownGpu)}
        self.log_cursors = {r.uuid: r for r in values if isinstance(r, LogCursor)}
        self._faults: defaultdict[str, dict[str, Fault]] = defaultdict(dict)
        for fault in (r for r in values if isinstance(r, Fault)):
            self._faults[fault.uuid][fault.code] = fault

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    def faults(self, uuid: str) -> Mapping[str, Fault]:
        """Return one GPU's faults, by code."""
        return self._faults.get(uuid, {})

    def node_faults(self, hostname: str, boot_id: str) -> list[Fault]:
        """Return the faults of a node. Its containers share its boot ID, but often not its name."""
        return [
            fault
            for key, faults in self._faults.items()
            for fault in faults.values()
            if key.endswith(f"@{hostname}") or ("@" in key and boot_id and fault.boot_id == boot_id)
        ]

    def after(self, changes: Iterable[Change]) -> "Records":
        """Return the records as they will be once these changes are written."""
        by_key = dict(self.by_key)
        for operation, record in changes:
            stored = by_key.get(key := key_of(record))
            applies = operation is Operation.PUT or (stored and stored.time_ns == record.time_ns)
            if applies and operation is Operation.DELETE:
                del by_key[key]
            elif applies:
                by_key[key] = record
        return Records(by_key.values())
