"""Fills dataclasses from YAML, as Go's strict JSON decoder fills structs."""

import dataclasses
import functools
import re
from types import UnionType
from typing import Any, Union, get_args, get_origin

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.hostfiles.formats.keys import match_key, suggest_key
from gpustat_svc.agent.hostfiles.formats.limits import Uint32
from gpustat_svc.agent.hostfiles.formats.yaml_node import YamlNode

_RANGES = {int: (-(1 << 63), (1 << 63) - 1), Uint32: (0, (1 << 32) - 1)}


def decode(kind: Any, node: YamlNode, key: str = "the file") -> Any:
    """Return the node as a value of type `kind`. Raises an InputError that calls the node `key`.

    A dataclass needs a `line` field, and its other fields are read from their camelCase keys.
    Like Go, this treats a null as the type's zero value.
    """
    if kind is str:
        return "" if node.value is None else node.as_text(key)
    if kind is bool:
        return node.as_bool(key)
    if kind in _RANGES:
        return 0 if node.value is None else node.as_int(key, *_RANGES[kind])
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # The only unions are of the form `X | None`.
        return decode(arguments[0], node, key)
    if origin is tuple:
        return tuple(_decode_item(arguments[0], item, key) for item in node.as_list(key))
    if origin is dict:
        entries = node.as_mapping(key).items()
        return {name: decode(arguments[1], child, quoted(name)) for name, child in entries}
    return _decode_dataclass(kind, node, key)


def _decode_item(kind: Any, item: YamlNode, key: str) -> Any:
    if item.value is None and dataclasses.is_dataclass(kind):
        raise InputError(f"line {item.line}: {key} has an empty entry, which can crash a runtime")
    return decode(kind, item, f"each entry of {key}")


def _decode_dataclass(kind: Any, node: YamlNode, key: str) -> Any:
    fields, values = _fields_by_key(kind), {}
    # Go converts YAML to JSON with sorted keys, so of `Kind` and `kind`, the later in order wins.
    for name, child in sorted(node.as_mapping(key).items()):
        if not (known := match_key(name, fields)):
            hint = suggest_key(name, fields)
            raise InputError(f"line {child.line}: unknown field {quoted(name)}{hint}")
        if child.value is not None:
            values[fields[known].name] = decode(fields[known].type, child, name)
    return kind(line=node.line, **values)


@functools.cache
def _fields_by_key(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    fields = (field for field in dataclasses.fields(kind) if field.name != "line")
    return {re.sub("_(.)", lambda match: match[1].upper(), field.name): field for field in fields}
