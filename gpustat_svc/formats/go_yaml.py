"""YAML and JSON as Go's sigs.k8s.io/yaml reads them, for runtimes and the device plugin alike.

PyYAML does the parsing, but not the typing of scalars: to it, the MIG name `1:0` is 60.
"""

import base64
import math
import re
import struct
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import yaml

from gpustat_svc.common.files import MAX_FILE_BYTES, decode_document
from gpustat_svc.errors import InputError
from gpustat_svc.formats.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP
from gpustat_svc.text import quoted

Scalar = None | bool | int | float | str

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE = "tag:yaml.org,2002:"
_WORDS: dict[str, Scalar] = {
    spelling: value
    for words, value in (
        ("y yes true on", True),
        ("n no false off", False),
        ("~ null", None),
    )
    for word in words.split()
    for spelling in (word, word.capitalize(), word.upper())
}
_WORDS[""] = None
_WORDS |= dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan)
_WORDS |= {s + w: float(s + "inf") for s in ("", "+", "-") for w in (".inf", ".Inf", ".INF")}
_INTEGER = re.compile(r"([-+]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO]?[0-7]+|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_FOREIGN_COMMENT = re.compile(r"(^|\s)/[/*]")
_TAG_TYPES = {"null": type(None), "bool": bool, "int": int, "float": float}


class YamlNode(NamedTuple):
    value: "Scalar | list[YamlNode] | dict[str, YamlNode]"
    line: int


def load(data: bytes) -> YamlNode:
    """The first document, read strictly; any others are ignored. Raises InputError."""
    return next(_documents(decode_document(data), strict=True), YamlNode(None, 1))


def load_all(data: bytes) -> list[YamlNode]:
    """The documents that are not empty. Of two equal keys, the later wins. Raises InputError."""
    text = decode_document(data).replace(
        "\n\ufeff", "\n"
    )  # Files that were joined may each have had one.
    return [node for node in _documents(text, strict=False) if node.value is not None]


def _documents(text: str, *, strict: bool) -> Iterator[YamlNode]:
    try:
        yield from _Builder(text, strict).documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        assert mark
        cause = " ".join(filter(None, (error.problem, error.context)))
        if text.startswith("\t", mark.index):
            cause = "a tab indents this line, and YAML allows only spaces"
        elif "nesting depth" in cause:  # libyaml looks ahead, and met its own limit first.
            cause = TOO_DEEP
        elif text.startswith("```", mark.index):
            cause = "``` is Markdown, not YAML"
        elif (at := text.find("\xa0", 0, mark.index + 1)) >= 0:
            cause += f" (line {_line_at(text, at)} has a no-break space, as web pages do)"
        elif _FOREIGN_COMMENT.search(text, 0, mark.index + 2):
            cause += " (only # starts a comment)"
        raise InputError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}") from None
    except yaml.reader.ReaderError as error:
        at = text.find(chr(error.character)) if isinstance(error.character, int) else 0
        raise InputError(f"line {_line_at(text, at)}: {error.reason}") from None
    except UnicodeError:  # A tag's %-escapes can be any bytes.
        raise InputError("a tag is not UTF-8") from None


def as_text(value: bool | int | float | str) -> str:
    """What Go makes of a scalar where it wants a string."""
    if isinstance(value, bool):
        return str(value).lower()
    return _float_text(value) if isinstance(value, float) else str(value)


def expect(kind: Any, words: str, node: YamlNode, key: str) -> Any:
    """The node's value, which must be of this type. Raises InputError."""
    if not isinstance(node.value, kind):
        raise mismatch(words, node, key)
    return node.value


def mismatch(words: str, node: YamlNode, key: str) -> InputError:
    value = node.value
    found = {"list": "a list", "dict": "a mapping", "NoneType": "empty"}.get(type(value).__name__)
    found = found or (f"the text {quoted(value)}" if isinstance(value, str) else str(value).lower())
    return InputError(f"line {node.line}: {key} must be {words}, not {found}")


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


class _Anchor(NamedTuple):
    """A value, and what each use of it counts against the limits."""

    node: YamlNode
    values: int
    characters: int
    height: int


class _Builder:
    def __init__(self, text: str, strict: bool) -> None:
        self._text = text
        self._strict = strict
        self._escapes_slashes = "\\/" in text
        self._next: Any = _Loader(text).get_event
        self._anchors: dict[str, _Anchor] = {}
        self._values = self._characters = self._deepest = 0
        self._in_brackets = False

    def documents(self) -> Iterator[YamlNode]:
        self._next()  # The stream's start.
        while not isinstance(self._next(), yaml.StreamEndEvent):
            node = self._node(self._next(), 1)
            self._next()  # The document's end, which may not be as it should.
            yield node

    def _node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if not (anchor := self._anchors.get(event.anchor or "")):
                raise InputError(f"line {line}: no finished value has the anchor of this alias")
            self._count(anchor.values, anchor.characters, depth + anchor.height, line)
            return anchor.node
        if not event.anchor:
            return self._plain_node(event, depth, line)
        self._anchors.pop(event.anchor, None)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        node = self._plain_node(event, depth, line)
        self._anchors[event.anchor] = _Anchor(
            node, self._values - values, self._characters - characters, self._deepest - depth
        )
        self._deepest = max(deepest, self._deepest)
        return node

    def _plain_node(self, event: Any, depth: int, line: int) -> YamlNode:
        if isinstance(event, yaml.ScalarEvent):
            self._count(1, len(event.value), depth - 1, line)
            return YamlNode(self._scalar(event, line), line)
        self._count(1, 0, depth, line)
        outer, self._in_brackets = self._in_brackets, bool(event.flow_style)
        read = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
        node = YamlNode(read(depth + 1), line)
        self._in_brackets = outer
        return node

    def _sequence(self, depth: int) -> list[YamlNode]:
        items = []
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, YamlNode]:
        mapping: dict[str, YamlNode] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key, line = self._node(event, depth)
            node = self._node(self._next(), depth)
            if key is None or isinstance(key, list | dict):
                raise InputError(f"line {line}: a key must be text")
            merges = key == "<<" and not getattr(event, "style", None)
            for name, value in (
                _merged(node) if merges else [(as_text(key), YamlNode(node.value, line))]
            ):
                if self._strict and name in mapping:  # Even where it overrides a merged key.
                    raise InputError(f"line {line}: the key {quoted(name)} is given twice")
                mapping[name] = value
        return mapping

    def _scalar(self, event: Any, line: int) -> Scalar:
        text: str = event.value
        if event.style == '"' and self._escapes_slashes:
            source = self._text[event.start_mark.index : event.end_mark.index]
            if "\\/" in source.replace("\\\\", ""):
                raise InputError(f"line {line}: runtimes do not know the escape \\/; write /")
        if self._in_brackets and not event.style and "?" in text:
            raise InputError(
                f"line {line}: within brackets, runtimes need {quoted(text)} in quotes"
            )
        if event.tag is None:
            return text if event.style else _resolved(text)
        return _tagged(event.tag.removeprefix(_CORE), text, line)

    def _count(self, values: int, characters: int, depth: int, line: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"line {line}: {TOO_DEEP}")
        if self._values > MAX_VALUES or self._characters > MAX_FILE_BYTES:
            raise InputError(
                f"line {line}: with aliases expanded, the file passes the limit of "
                f"{MAX_FILE_BYTES >> 20} MiB or {MAX_VALUES:,} values"
            )


def _merged(node: YamlNode) -> list[tuple[str, YamlNode]]:
    entries: list[tuple[str, YamlNode]] = []
    for source, line in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(source, dict):
            raise InputError(f"line {line}: << takes a mapping, or a list of them")
        entries += source.items()
    return entries


def _resolved(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    digits = text if text[0] == "." else text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        octal = match[2][0] == "0" and match[2].isdecimal()
        number = int(digits, 8 if octal else 0)
        if -(1 << 63) <= number < 1 << (63 if match[1] else 64):
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def _tagged(tag: str, text: str, line: int) -> Scalar:
    if tag == "binary":
        try:
            return base64.b64decode(text.replace("\n", ""), validate=True).decode(errors="replace")
        except ValueError:
            raise InputError(f"line {line}: {quoted(text)} is not base64") from None
    if tag not in _TAG_TYPES:
        return text
    value = _resolved(text)
    if tag == "float" and type(value) is int:
        return float(value)
    if type(value) is not _TAG_TYPES[tag]:
        raise InputError(f"line {line}: {quoted(text)} is no !!{tag}")
    return value


def _float_text(value: float) -> str:
    """The fewest digits that tell this 32-bit float from all others, laid out as Go's %g."""
    single = _single(value)
    if not math.isfinite(single):
        return "NaN" if math.isnan(single) else "+Inf" if single > 0 else "-Inf"
    text = next(t for n in range(9) if _single(float(t := f"{single:.{n}e}")) == single)
    return format(Decimal(text), "f") if -4 <= int(text.partition("e")[2]) < 6 else text


def _single(value: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)
