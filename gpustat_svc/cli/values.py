"""Reads the values of options. Each function raises ValueError, saying what would be right."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from gpustat_svc.common.address import TcpAddress, parse_address
from gpustat_svc.common.files import MAX_FILE_BYTES, decode, decode_document
from gpustat_svc.errors import InputError
from gpustat_svc.node.settings import MAX_INTERVAL, MIN_INTERVAL
from gpustat_svc.text import quoted, valid_unicode
from gpustat_svc.v1.gpu_stats_pb2 import PreviewInjectionRequest

MAX_GRACE_SECONDS = 600.0
MAX_SIZE_BYTES = (1 << 63) - 1

_QUANTITY = re.compile(r"([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}) ?([a-z]*)")
_SECONDS_PER_UNIT: dict[str, Decimal | int] = {
    "": 1,
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "h": 3600,
}
# A bare G is left out: Kubernetes reads it as 10^9, and Slurm and Docker as 2^30.
_BYTES_PER_UNIT = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}


def interval(text: str) -> float:
    return _duration(text, MIN_INTERVAL, MAX_INTERVAL)


def grace(text: str) -> float:
    return _duration(text, 0, MAX_GRACE_SECONDS)


def _duration(text: str, minimum: float, maximum: float) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _SECONDS_PER_UNIT:
        raise ValueError(f"{quoted(text)} is not a duration such as 250ms or 2s.")
    seconds = float(Decimal(match[1]) * _SECONDS_PER_UNIT[match[2]])
    if not minimum <= seconds <= maximum:
        raise ValueError(f"{quoted(text)} is not from {minimum:g}s to {maximum:g}s.")
    return seconds


def size(text: str) -> int:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _BYTES_PER_UNIT:
        raise ValueError(f"{quoted(text)} is not a size with a unit, such as 8GiB, 8GB or 8000MiB.")
    count = int(Decimal(match[1]) * _BYTES_PER_UNIT[match[2]])
    if count > MAX_SIZE_BYTES:
        raise ValueError(f"{quoted(text)} is too large.")
    return count


def memory(text: str) -> int:
    if not (count := size(text)):
        raise ValueError(f"{quoted(text)} is no memory at all.")
    return count


def devices(text: str) -> list[str]:
    # An unset shell variable must not come to mean "every GPU".
    if not (entries := valid_unicode(text).replace(",", " ").split()):
        raise ValueError(f"{quoted(text)} names no device.")
    return entries


def xids(text: str) -> tuple[int, ...]:
    if text == "none":
        return ()
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", text):
        raise ValueError(f"{quoted(text)} is neither a list of XIDs, such as 48,79, nor `none`.")
    return tuple(int(entry) for entry in text.split(","))


def path(text: str) -> Path:
    if not text:  # To Path, that is the working directory.
        raise ValueError("The path is empty.")
    return Path(text)


def tcp_address(text: str) -> TcpAddress:
    if not isinstance(address := parse_address(text), TcpAddress):
        raise ValueError(f"{quoted(text)} is not host:port.")
    return address


def socket_path(text: str) -> Path:
    """Kubernetes' own tools want it as a URI."""
    return path(text.removeprefix("unix://").removeprefix("unix:"))


def directory(text: str) -> Path:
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
    return decode(file_bytes(name))


def oci_config_file(name: str) -> PreviewInjectionRequest:
    """Return a request that holds an OCI config exactly as it is saved.

    The bytes are not decoded, because runtimes reject a byte order mark and the user must be told.
    """
    data: Any = file_bytes(name)
    try:
        return PreviewInjectionRequest(oci_config_json=data)
    except ValueError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as that, without a BOM.") from None
