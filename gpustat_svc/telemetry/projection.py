"""Cuts a Gpu down to the fields that a caller asked for.

Not protobuf's FieldMask, whose paths cannot enter a repeated field, as `processes.pid` does.
"""

import functools
from typing import Any, NamedTuple

from gpustat_svc.v1.snapshot_pb2 import Gpu

ALWAYS = ("index", "uuid")


class _Plan(NamedTuple):
    clear: list[str]
    enter: list[tuple[str, "_Plan"]]


def unknown_field(path: str) -> str | None:
    """If this is no path within Gpu, a sentence on what could stand where it goes wrong."""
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
    _follow(_gpu_plan(paths), gpu)


@functools.lru_cache(maxsize=256)
def _gpu_plan(paths: tuple[str, ...]) -> _Plan:
    return _plan(Gpu.DESCRIPTOR, [*ALWAYS, *paths])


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


def _follow(plan: _Plan, message: Any) -> None:
    for name in plan.clear:
        message.ClearField(name)
    for name, inner in plan.enter:
        value = getattr(message, name)
        if not hasattr(value, "DESCRIPTOR"):  # Repeated.
            for item in value:
                _follow(inner, item)
        elif message.HasField(name):  # Touching an absent message would create it.
            _follow(inner, value)
