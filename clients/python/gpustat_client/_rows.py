"""Turns snapshots into flat rows, for pandas or a CSV file."""

from collections.abc import Iterable, Iterator
from datetime import timezone
from typing import Any

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from gpustat_svc.v1.snapshot_pb2 import Snapshot


def to_rows(snapshots: Snapshot | Iterable[Snapshot | None]) -> list[dict[str, Any]]:
    """Return one row for each GPU of each snapshot, with None for every unknown value.

        pandas.DataFrame(to_rows(client.snapshot()))

    Every row has the same keys: `hostname`, `sample_time`, `health.conditions` (their codes, with
    commas between them), and the path of each single value within `Gpu`, such as
    `memory.free_bytes`. An enum is a word such as "HEALTHY", and a time is a datetime in UTC.
    Lists, such as the processes and MIG devices, are left out.

    Args:
        snapshots: One snapshot, or any finite number of them. None is skipped, so that the
            snapshots of all the nodes of a `Fleet` can be given.
    """
    rows = []
    for snapshot in [snapshots] if isinstance(snapshots, Snapshot) else filter(None, snapshots):
        time = snapshot.sample_time.ToDatetime(timezone.utc)
        for gpu in snapshot.gpus:
            row = {"hostname": snapshot.hostname, "sample_time": time, **dict(_columns(gpu))}
            codes = ",".join(condition.code for condition in gpu.health.conditions)
            rows.append(row | {"health.conditions": codes if gpu.HasField("health") else None})
    return rows


def _columns(message: Any, prefix: str = "", is_set: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each single field in a message, and in those within it."""
    for field in message.DESCRIPTOR.fields:
        path, value = prefix + field.name, getattr(message, field.name)
        if not isinstance(value, Message | str | int | float):
            continue
        is_known = message.HasField(field.name) if field.has_presence else is_set
        if isinstance(value, Timestamp):
            yield path, value.ToDatetime(timezone.utc) if is_known else None
        elif isinstance(value, Message):
            yield from _columns(value, f"{path}.", is_known)
        elif enum := field.enum_type:
            # The zero value is always PREFIX_UNSPECIFIED. A newer server may send unknown values.
            known = enum.values_by_number.get(value) if value else None
            yield path, known and known.name[enum.values[0].name.rindex("_") + 1 :]
        else:
            yield path, value if is_known else None
