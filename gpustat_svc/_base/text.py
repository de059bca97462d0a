"""Makes text from outside, such as a process name or a caller's typo, safe to store and show."""

from collections.abc import Iterable

MAX_QUOTED_LENGTH = 80
MAX_LISTED_NAMES = 4


def printable(text: str) -> str:
    """Return the text with every control character escaped, for a terminal, log or label."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    """Return a value in quotes, shortened so that a message about it fits in a gRPC trailer."""
    return repr(text[:MAX_QUOTED_LENGTH]) + ("..." if len(text) > MAX_QUOTED_LENGTH else "")


def valid_unicode(text: str) -> str:
    """Return the text with "?" for each surrogate, which a protobuf string would reject.

    Python uses surrogates for the bytes of paths and environment variables that are not UTF-8.
    """
    return text.encode(errors="replace").decode()


def short_list(names: Iterable[str]) -> str:
    """Return the first few distinct names for use in a sentence, such as "a, b and 3 more"."""
    distinct = list(dict.fromkeys(names))
    more = f" and {count} more" if (count := len(distinct[MAX_LISTED_NAMES:])) else ""
    return ", ".join(name[:200] for name in distinct[:MAX_LISTED_NAMES]) + more


def format_mib(size: int) -> str:
    """Return a size in MiB, rounded down so that room is never overstated, or in bytes if less."""
    return f"{size:,} bytes" if 0 < size < 1 << 20 else f"{size >> 20:,} MiB"
