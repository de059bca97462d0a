"""A parsed YAML value that knows its line, so that an error about it can say where it is."""

from typing import NamedTuple

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.text import quoted

Scalar = bool | int | float | str | None


class YamlNode(NamedTuple):
    """A value in a YAML document, and its line.

    Each `as_` method returns the value as one type, or raises an InputError that calls it `key`.
    """

    value: "Scalar | list[YamlNode] | dict[str, YamlNode]"
    line: int

    def find(self, *path: str) -> "YamlNode | None":
        """Return the node under these nested keys, or None if it is absent, null or empty."""
        if not path:
            return None if self.value in (None, "", {}) else self
        child = self.value.get(path[0]) if isinstance(self.value, dict) else None
        return child.find(*path[1:]) if child else None

    def as_mapping(self, key: str) -> "dict[str, YamlNode]":
        if not isinstance(self.value, dict):
            raise self.type_error(key, "a mapping")
        return self.value

    def as_list(self, key: str) -> "list[YamlNode]":
        if not isinstance(self.value, list):
            raise self.type_error(key, "a list")
        return self.value

    def as_bool(self, key: str) -> bool:
        if not isinstance(self.value, bool):
            raise self.type_error(key, "true or false")
        return self.value

    def as_int(self, key: str, least: int, most: int) -> int:
        """Return the value as an integer in this range. Like Go, this accepts 4.0 for 4."""
        value = self.value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.type_error(key, f"a whole number from {least:,} to {most:,}")
        return value

    def as_text(self, key: str) -> str:
        """Return the value as text. Like Go, this converts numbers and booleans, so 1.0 is "1"."""
        if isinstance(self.value, str):
            return self.value
        if not isinstance(self.value, int | float):
            raise self.type_error(key, "text")
        return str(self.value).lower().removesuffix(".0")

    def type_error(self, key: str, expected: str) -> InputError:
        """Return the error that says what `key` must be, and what it is instead."""
        names = {list: "a list", dict: "a mapping", type(None): "empty"}
        if isinstance(self.value, str):
            found = f"the text {quoted(self.value)}"
        else:
            found = names.get(type(self.value)) or str(self.value).lower()
        return InputError(f"line {self.line}: {key} must be {expected}, not {found}")
