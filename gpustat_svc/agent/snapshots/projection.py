"""Reduces a `Gpu` to the fields that a caller asked for.

Protobuf's FieldMask cannot be used, because its paths cannot enter a repeated field as
`processes.pid` does: see google/protobuf/field_mask.proto.
"""

import functools
from typing import Any, NamedTuple

from gpustat_svc.v1.snapshot_pb2 import Gpu

ALWAYS_KEPT = ("index", "uuid")


class _Plan(NamedTuple):
    """The fields to clear in a message, and the plans for those that are partly kept."""

    clear: list[str]
    enter: list[tuple[str, "_Plan"]]


def unknown_field(path: str) -> str | None:
    """Return None for a valid path within `Gpu`, or else a sentence that lists the valid fields."""
    message: Any = Gpu.DESCRIPTOR
    walked = "Gpu"
    for name in path.split("."):
        if message is None:
            return f"{walked} has no fields."
        if name not in message.fields_by_name:
            return f"{walked} has: {', '.join(message.fields_by_name)}."
        message = message.fields_by_name[name].message_type
        walked += f".{name}"
    return None


def keep_only(gpu: Gpu, paths: tuple[str, ...]) -> None:
    """Clear every field of the GPU that these paths do not cover."""
    _apply(_gpu_plan(paths), gpu)


@functools.lru_cache(maxsize=256)
def _gpu_plan(paths: tuple[str, ...]) -> _Plan:
    return _plan(Gpu.DESCRIPTOR, [*ALWAYS_KEPT, *paths])


def _plan(message: Any, paths: list[str]) -> _Plan:
    plan = _Plan([], [])
    for name, field in message.fields_by_name.items():
        if name in paths:
            continue
        if below := [path.partition(".")[2] for path in paths if path.startswith(f"{name}.")]:
            plan.enter.append((name, _plan(field.message_type, below)))
        else:
            plan.clear.append(name)
    return plan


def _apply(plan: _Plan, message: Any) -> None:
    for name in plan.clear:
        message.ClearField(name)
    for name, inner in plan.enter:
        value = getattr(message, name)
        if not hasattr(value, "DESCRIPTOR"):  # The field is repeated.
            for item in value:
                _apply(inner, item)
        elif message.HasField(name):  # Clearing a field of an absent message would create it.
            _apply(inner, value)
