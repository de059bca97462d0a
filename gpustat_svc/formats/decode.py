"""Fills dataclasses from YAML, as Go's strict JSON decoder fills structs."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from gpustat_svc.errors import InputError
from gpustat_svc.formats.go_yaml import YamlNode, as_text, expect, mismatch
from gpustat_svc.formats.limits import Uint32
from gpustat_svc.text import quoted

T = TypeVar("T")
# Takes a value that is not null, and its key for messages.
Decoder = Callable[[YamlNode, str], Any]

_RANGES: dict[Any, range] = {int: range(-(1 << 63), 1 << 63), Uint32: range(1 << 32)}


def decode(kind: type[T], node: YamlNode) -> T:
    """Raises InputError."""
    result: T = _decoder(kind)(node, "the file")  # type: ignore[arg-type]
    return result


@functools.cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _decoder(next(argument for argument in arguments if argument is not NoneType))
    if origin is tuple:
        return functools.partial(_items, arguments[0])
    if origin is dict:
        return _labels
    if kind in _RANGES:
        return functools.partial(_integer, _RANGES[kind])
    if dataclasses.is_dataclass(kind):
        fields: list[Any] = [field for field in dataclasses.fields(kind) if field.name != "line"]
        by_key = {f.name.replace("_", ""): (f.name, _decoder(f.type)) for f in fields}
        return functools.partial(_struct, kind, by_key)
    return _flag if kind is bool else _text


def _struct(kind: Any, fields: dict[str, tuple[str, Decoder]], node: YamlNode, key: str) -> Any:
    values = {}
    # Keys match in any case. Of two spellings, Go sees the one that sorts last.
    for name, child in sorted(expect(dict, "a mapping", node, key).items()):
        if name.lower() not in fields:
            spellings = [re.sub("_(.)", lambda m: m[1].upper(), f) for f, _ in fields.values()]
            near = difflib.get_close_matches(name[:40], spellings, n=1)
            hint = f" (did you mean {near[0]}?)" if near else ""
            raise InputError(f"line {child.line}: unknown field {quoted(name)}{hint}")
        if child.value is not None:
            field, decoder = fields[name.lower()]
            values[field] = decoder(child, name)
    return kind(line=node.line, **values)


def _items(kind: Any, node: YamlNode, key: str) -> tuple[Any, ...]:
    decoder, entry, items = _decoder(kind), f"each entry of {key}", []
    for item in expect(list, "a list", node, key):
        if item.value is not None:
            items.append(decoder(item, entry))
        elif dataclasses.is_dataclass(kind):
            raise InputError(
                f"line {item.line}: {key} has an empty entry, which can crash a runtime"
            )
        else:
            items.append("" if kind is str else 0)
    return tuple(items)


def _labels(node: YamlNode, key: str) -> dict[str, str]:
    labels = expect(dict, "a mapping", node, key).items()
    return {name: "" if n.value is None else _text(n, quoted(name)) for name, n in labels}


def _text(node: YamlNode, key: str) -> str:
    return as_text(expect(str | int | float, "text", node, key))


def _flag(node: YamlNode, key: str) -> bool:
    return bool(expect(bool, "true or false", node, key))


def _integer(allowed: range, node: YamlNode, key: str) -> int:
    value = (
        int(node.value) if isinstance(node.value, float) and node.value.is_integer() else node.value
    )
    if type(value) is not int or value not in allowed:
        raise mismatch(f"a whole number from {allowed.start} to {allowed.stop - 1}", node, key)
    return value
