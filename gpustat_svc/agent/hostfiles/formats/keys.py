"""Matches the keys in a file to the fields that a Go program knows."""

from collections.abc import Collection


def match_key(written: str, known: Collection[str]) -> str | None:
    """Return the known key that Go's JSON decoder takes this one for. It ignores case."""
    if written in known:
        return written
    lowered = written.lower()
    return next((key for key in known if key.lower() == lowered), None)


def suggest_key(written: str, known: Collection[str]) -> str:
    """Return " (did you mean KEY?)" to end a message with, or "" if no known key is similar."""
    import difflib

    similar = difflib.get_close_matches(written[:40], known, n=1)
    return f" (did you mean {similar[0]}?)" if similar else ""
