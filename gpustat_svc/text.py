"""Keeps text from outside, such as a process's name or a caller's typo, harmless to show."""

from collections.abc import Iterable

QUOTE_LIMIT = 80
LISTED = 4


def printable(text: str) -> str:
    """Spell out whatever could drive a terminal, reorder a line or start a new one."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    """For echoing a value in a message, which may have to fit in a gRPC trailer."""
    return repr(text[:QUOTE_LIMIT]) + ("..." if len(text) > QUOTE_LIMIT else "")


def valid_unicode(text: str) -> str:
    """Paths and environment variables can hold bytes that a protobuf string refuses."""
    return text.encode(errors="replace").decode()


def short_list(names: Iterable[str]) -> str:
    """A list for a sentence, cut short if it is long."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - LISTED} more" if len(distinct) > LISTED else ""
    return ", ".join(name[:200] for name in distinct[:LISTED]) + more


def format_mib(size: int) -> str:
    """Bytes, for a sentence. Rounded down, as room should be, unless that would leave nothing."""
    return f"{size:,} bytes" if 0 < size < 1 << 20 else f"{size >> 20:,} MiB"
