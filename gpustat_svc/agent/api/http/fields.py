"""Reads optional fields of the API's messages."""

from typing import Any


def field_value(message: Any, path: str) -> Any:
    """Return the value at a dotted path such as "power.draw_watts", or None if it is unset."""
    *parents, name = path.split(".")
    for parent in parents:
        message = getattr(message, parent)
    return getattr(message, name) if message.HasField(name) else None
