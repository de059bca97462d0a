"""Reads YAML and JSON as Go's sigs.k8s.io/yaml does, which runtimes and the device plugin use.

PyYAML parses the text, but this module decides the type of each scalar, because the two libraries
disagree. For example, PyYAML reads the MIG device name `1:0` as the base-60 number 60.

These differences from Go remain:

- The escape \\' is refused, and so is an unquoted value in brackets that ends in a colon.
- `0b-1` and a value tagged !!timestamp or !!binary are plain text. Go decodes a !!binary one.
- An unquoted float in a field that takes text keeps the digits of a 64-bit float, so 0.123456789 is
  unchanged and 1e6 becomes 1000000. Go formats a 32-bit float, which gives 0.12345679 and 1e+06.
- `.inf` and `.nan` in such a field become inf and nan. Go makes them +Inf and NaN.

The Go library is https://github.com/kubernetes-sigs/yaml/blob/master/yaml.go
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.files import MAX_FILE_BYTES
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.hostfiles.formats.limits import MAX_DEPTH, MAX_YAML_VALUES, TOO_DEEP
from gpustat_svc.agent.hostfiles.formats.yaml_node import Scalar, YamlNode

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_KEYWORDS: dict[str, Scalar] = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False), ("~ null", None))
    for word in words.split()
    for spelling in (word, word.capitalize(), word.upper())
}
_KEYWORDS |= {"": None, ".nan": math.nan, ".NaN": math.nan, ".NAN": math.nan}
_KEYWORDS |= {s + w: float(s + "inf") for s in ("", "+", "-") for w in (".inf", ".Inf", ".INF")}
_INTEGER = re.compile(r"([-+]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO]?[0-7]+|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_C_COMMENT = re.compile(r"(^|\s)/[/*]")
_TAG_TYPES = {"null": type(None), "bool": bool, "int": int, "float": float}


def load(text: str) -> YamlNode:
    """Return the first document, in which no key may be repeated. Raises InputError."""
    return next(_documents(text, unique_keys=True), YamlNode(None, 1))


def load_all(text: str) -> list[YamlNode]:
    """Return every document that is not empty. A repeated key overrides. Raises InputError."""
    # When files are concatenated, each one's byte order mark ends up at the start of a line.
    documents = _documents(text.replace("\n\ufeff", "\n"), unique_keys=False)
    return [document for document in documents if document.value is not None]


def _documents(text: str, *, unique_keys: bool) -> Iterator[YamlNode]:
    try:
        yield from _TreeBuilder(text, unique_keys).documents()
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain_syntax_error(text, error)) from None
    except yaml.reader.ReaderError as error:
        position = text.find(chr(error.character)) if isinstance(error.character, int) else 0
        raise InputError(f"line {_line_at(text, position)}: {error.reason}") from None
    except UnicodeError:  # The %-escapes in a tag can stand for any bytes.
        raise InputError("a tag is not UTF-8") from None


def _explain_syntax_error(text: str, error: yaml.MarkedYAMLError) -> str:
    """Return the error's place and cause, naming the mistake if it is a common one."""
    mark = error.problem_mark or error.context_mark
    assert mark
    cause = " ".join(filter(None, (error.problem, error.context)))
    if text.startswith("\t", mark.index):
        cause = "a tab indents this line, and YAML allows only spaces"
    elif "nesting depth" in cause:  # libyaml looks ahead, so it can reach its own limit first.
        cause = TOO_DEEP
    elif text.startswith("```", mark.index):
        cause = "``` is Markdown, not YAML"
    elif (position := text.find("\xa0", 0, mark.index + 1)) >= 0:
        cause += f" (line {_line_at(text, position)} has a no-break space, perhaps from a web page)"
    elif _C_COMMENT.search(text, 0, mark.index + 2):
        cause += " (only # starts a comment)"
    return f"line {mark.line + 1}, column {mark.column + 1}: {cause}"


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


class _Anchor(NamedTuple):
    """An anchored node, and how much each alias of it counts against the limits."""

    node: YamlNode
    values: int
    characters: int
    height: int


class _TreeBuilder:
    """Builds nodes from the parser's events, and stops as soon as the file is over a limit.

    An alias counts as a copy of its anchor, because a few lines of aliases can expand to gigabytes.
    """

    def __init__(self, text: str, unique_keys: bool) -> None:
        self._text = text
        self._unique_keys = unique_keys
        self._has_escaped_slash = "\\/" in text
        self._next_event: Any = _Loader(text).get_event
        self._anchors: dict[str, _Anchor] = {}
        self._values = self._characters = self._deepest = 0
        self._in_brackets = False

    def documents(self) -> Iterator[YamlNode]:
        self._next_event()  # This skips the start of the stream.
        while not isinstance(self._next_event(), yaml.StreamEndEvent):
            node = self._node(self._next_event(), 1)
            self._next_event()  # Reading the end of the document reports any stray text there.
            yield node

    def _node(self, event: Any, depth: int) -> YamlNode:
        """Return the node that starts with this event, following or recording its anchor."""
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if not (anchor := self._anchors.get(event.anchor or "")):
                raise InputError(f"line {line}: this alias has no complete anchor before it")
            self._count(anchor.values, anchor.characters, depth + anchor.height, line)
            return anchor.node
        if not event.anchor:
            return self._new_node(event, depth, line)
        self._anchors.pop(event.anchor, None)
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        node = self._new_node(event, depth, line)
        self._anchors[event.anchor] = _Anchor(
            node, self._values - values, self._characters - characters, self._deepest - depth
        )
        self._deepest = max(deepest, self._deepest)
        return node

    def _new_node(self, event: Any, depth: int, line: int) -> YamlNode:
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
        while not isinstance(event := self._next_event(), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, YamlNode]:
        """Return a mapping in which each value has the line of its key."""
        mapping: dict[str, YamlNode] = {}
        while not isinstance(event := self._next_event(), yaml.MappingEndEvent):
            key, node = self._node(event, depth), self._node(self._next_event(), depth)
            if key.value == "<<" and not getattr(event, "style", None):
                entries = _merged_entries(node)
            else:
                entries = [(key.as_text("a key"), YamlNode(node.value, key.line))]
            for name, value in entries:
                # Go refuses a repeated key even if the first came from a merge.
                if self._unique_keys and name in mapping:
                    raise InputError(f"line {key.line}: the key {quoted(name)} is given twice")
                mapping[name] = value
        return mapping

    def _scalar(self, event: Any, line: int) -> Scalar:
        """Return a scalar's value, refusing two forms that PyYAML accepts and Go does not."""
        text: str = event.value
        if event.style == '"' and self._has_escaped_slash:
            source = self._text[event.start_mark.index : event.end_mark.index]
            if "\\/" in source.replace("\\\\", ""):
                raise InputError(f"line {line}: runtimes do not know the escape \\/; write /")
        if self._in_brackets and not event.style and "?" in text:
            raise InputError(f"line {line}: in brackets, runtimes need {quoted(text)} in quotes")
        if event.tag is None:
            return text if event.style else _unquoted_value(text)
        return _tagged_value(event.tag.removeprefix("tag:yaml.org,2002:"), text, line)

    def _count(self, values: int, characters: int, depth: int, line: int) -> None:
        """Add a node to the totals. Raises InputError if one of them is then over its limit."""
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"line {line}: {TOO_DEEP}")
        if self._values > MAX_YAML_VALUES or self._characters > MAX_FILE_BYTES:
            limit = f"the limit of {MAX_FILE_BYTES >> 20} MiB or {MAX_YAML_VALUES:,} values"
            raise InputError(f"line {line}: with aliases expanded, the file is over {limit}")


def _merged_entries(node: YamlNode) -> list[tuple[str, YamlNode]]:
    """Return the entries that a `<<` key brings in, from a mapping or a list of mappings."""
    sources = node.value if isinstance(node.value, list) else [node]
    return [entry for source in sources for entry in source.as_mapping("what << merges").items()]


def _unquoted_value(text: str) -> Scalar:
    """Return the boolean, null or number that Go sees in an unquoted scalar, or else its text."""
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    digits = text if text[0] == "." else text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        octal = match[2][0] == "0" and match[2].isdecimal()
        number = int(digits, 8 if octal else 0)
        # Go's integers are an int64 or, if they have no sign, a uint64. Larger ones are floats.
        if -(1 << 63) <= number < 1 << (63 if match[1] else 64):
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def _tagged_value(tag: str, text: str, line: int) -> Scalar:
    """Return the value of a scalar such as `!!int 1`. With an unknown tag, it is its text."""
    if tag not in _TAG_TYPES:
        return text
    value = _unquoted_value(text)
    if tag == "float" and type(value) is int:
        return float(value)
    if type(value) is not _TAG_TYPES[tag]:
        raise InputError(f"line {line}: {quoted(text)} is not a valid !!{tag}")
    return value
