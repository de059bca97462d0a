"""Parsers for option values. Each raises ValueError with a message for the user."""

import re
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import click

from gpustat_svc._base.address import TcpAddress, parse_address
from gpustat_svc._base.errors import InputError
from gpustat_svc._base.files import MAX_FILE_BYTES
from gpustat_svc._base.quantities import parse_duration, parse_size
from gpustat_svc._base.text import quoted, valid_unicode
from gpustat_svc.agent.hostfiles.documents import decode_document
from gpustat_svc.agent.settings import MAX_INTERVAL_SECONDS, MIN_INTERVAL_SECONDS
from gpustat_svc.v1.gpu_stats_pb2 import PreviewInjectionRequest

MAX_GRACE_SECONDS = 600.0
MAX_SPAN_SECONDS = 366 * 86400
MAX_AGO_SECONDS = 3660 * 86400

# A date may lack its hyphens, so that 20261101 is not taken for a number of seconds.
_ISO_TIME = re.compile(
    r"(?P<year>[0-9]{4}(?=-)|20[0-9]{2})(?P<dash>-?)(?P<month>[0-9]{2})(?P=dash)(?P<day>[0-9]{2})"
    r"(?:[T ](?P<hour>[0-9]{2})(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}))?)?"
    r"(?:(?<=:[0-9]{2}:[0-9]{2})[.,](?P<fraction>[0-9]{1,9}))?"
    r" ?(?P<offset>Z|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)?)?",
    re.IGNORECASE,
)


def interval(text: str) -> float:
    """Return the seconds in a poll or stream interval, such as 250ms."""
    return parse_duration(text, MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS)


def grace(text: str) -> float:
    """Return the seconds in a lease grace period, which may be zero."""
    return parse_duration(text, 0, MAX_GRACE_SECONDS)


def time_span(text: str) -> float:
    """Return the seconds in a duration of up to a year, such as 12h."""
    return parse_duration(text, 0.001, MAX_SPAN_SECONDS)


def moment(text: str) -> datetime:
    """Return the time that is a duration ago, or that an ISO date with an optional time names.

    Without an offset, that is in local time. The result always has a time zone.
    """
    if not (match := _ISO_TIME.fullmatch(text.strip())):
        try:
            seconds = parse_duration(text, 0, MAX_AGO_SECONDS)
        except ValueError:
            raise ValueError(
                f"{quoted(text)} is neither a duration of up to ten years, such as 12h or 30d, "
                "nor a date such as 2026-11-01 or 2026-11-01T09:30."
            ) from None
        return (datetime.now(timezone.utc) - timedelta(seconds=seconds)).astimezone()
    # Before Python 3.11, datetime.fromisoformat accepts only a few of these forms.
    year, month, day, hour, minute, second = (
        int(match[part] or 0) for part in ("year", "month", "day", "hour", "minute", "second")
    )
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    try:
        if not 1970 <= year <= 2200:
            raise ValueError("year must be in 1970..2200")
        zone = _time_zone(match["offset"]) if match["offset"] else None
        named = datetime(year, month, day, hour, minute, second, microsecond, zone)
    except ValueError as error:
        raise ValueError(f"{quoted(text)} is not a valid date: {error}.") from None
    return named if zone else named.astimezone()


def _time_zone(offset: str) -> timezone:
    """Return the time zone of an ISO offset, such as Z, +02 or -03:30."""
    digits = offset[1:].replace(":", "").ljust(4, "0")
    size = timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
    return timezone(-size if offset.startswith("-") else size)


def memory(text: str) -> int:
    """Return the bytes in a size that must not be zero."""
    if not (count := parse_size(text)):
        raise ValueError(f"{quoted(text)} must be more than zero bytes.")
    return count


def size_or_zero(text: str) -> int:
    """Return the bytes in a size that may be zero, which needs no unit."""
    return 0 if text.strip() == "0" else parse_size(text)


def devices(text: str) -> list[str]:
    """Return the device selectors in a list that is separated by commas or spaces.

    An empty list is an error. Otherwise an unset shell variable would select every GPU.
    """
    if not (entries := valid_unicode(text).replace(",", " ").split()):
        raise ValueError(f"{quoted(text)} names no device.")
    return entries


def flatten(_context: click.Context, _parameter: click.Parameter, lists: Any) -> list[str]:
    """Return all entries of an option that is repeated and takes a list each time."""
    return [entry for entries in lists for entry in entries]


def words(text: str) -> str:
    """Return the stripped text. A blank text, as from an unset shell variable, is an error."""
    if not text.strip():
        raise ValueError("It is empty.")
    return valid_unicode(text.strip())


def pod_pattern(text: str) -> str:
    if not re.fullmatch(r"[^/\s]+/[^/\s]+", text):
        raise ValueError(f"{quoted(text)} is not NAMESPACE/NAME, such as ops/agent-*.")
    return text


def xids(text: str) -> tuple[int, ...]:
    """Return the XIDs in a comma-separated list, or no XIDs for "none"."""
    if text == "none":
        return ()
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", text):
        raise ValueError(f"{quoted(text)} is neither a list of XIDs, such as 48,79, nor `none`.")
    return tuple(int(entry) for entry in text.split(","))


def path(text: str) -> Path:
    """Return a path, rejecting the empty string, which Path would take for "."."""
    if not text:
        raise ValueError("The path is empty.")
    return Path(text)


def tcp_address(text: str) -> TcpAddress:
    """Return a host:port address, rejecting a Unix socket."""
    if not isinstance(address := parse_address(text), TcpAddress):
        raise ValueError(f"{quoted(text)} is not host:port.")
    return address


def socket_path(text: str) -> Path:
    """Return a socket's path, which may be written as a unix: URI as Kubernetes' tools expect."""
    return path(text.removeprefix("unix://").removeprefix("unix:"))


def directory(text: str) -> Path:
    """Return the absolute path of a directory that exists."""
    if not path(text).is_dir():
        raise ValueError(f"{text!r} is not a directory.")
    return Path(text).resolve()


def file_bytes(name: str) -> bytes:
    """Return the contents of a file or pipe, or of stdin for "-". They must be valid text."""
    try:
        with click.open_file(str(path(name)), "rb") as file:
            data: bytes = file.read(MAX_FILE_BYTES + 1)
        if not decode_document(data).strip():
            raise ValueError(f"{name} is empty.")
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}.") from error
    except InputError as error:
        raise ValueError(f"{name}: {error}.") from error
    return data


def text_file(name: str) -> str:
    """Return the text of a file or pipe, or of stdin for "-"."""
    return decode_document(file_bytes(name))


def oci_config_file(name: str) -> PreviewInjectionRequest:
    """Return a request that holds an OCI config exactly as it is saved.

    The bytes are not decoded, because runtimes reject a byte order mark and the user must be told.
    """
    data: Any = file_bytes(name)
    try:
        return PreviewInjectionRequest(oci_config_json=data)
    except ValueError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as UTF-8 without a BOM.") from None
