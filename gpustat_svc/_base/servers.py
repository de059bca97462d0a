"""Parses lists of servers: addresses with commas between them, and `@FILE` for a hosts file."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path

from gpustat_svc._base.address import DEFAULT_PORT, Address, TcpAddress, parse_address
from gpustat_svc._base.files import decode
from gpustat_svc._base.text import quoted

MAX_SERVERS = 5000
MAX_HOSTS_FILE_BYTES = 1 << 20

# A number alone is a port without its host, far more often than it is a host name.
_HOST = re.compile(r"(?![0-9]+$)[\w.-]{1,253}", re.ASCII)


def parse_servers(text: str) -> list[Address]:
    """Return the distinct servers of a list, in order. Raises ValueError, with the cause."""
    servers: list[Address] = []
    for entry in filter(None, map(str.strip, text.split(","))):
        servers += _read_hosts_file(entry[1:].strip()) if entry[0] == "@" else [_parse(entry)]
    if not servers:
        raise ValueError(f"{quoted(text)} names no server.")
    if len(distinct := list(dict.fromkeys(servers))) > MAX_SERVERS:
        raise ValueError(f"There are {len(distinct):,} servers; the limit is {MAX_SERVERS:,}.")
    return distinct


def _parse(entry: str) -> Address:
    """Return an address in which the port may be left out."""
    if entry.startswith("unix:"):
        return parse_address(entry)
    with suppress(ValueError):
        host = ipaddress.ip_address(entry.removeprefix("[").removesuffix("]"))
        return TcpAddress(str(host), DEFAULT_PORT)
    try:
        address = parse_address(f"{entry}:{DEFAULT_PORT}" if _HOST.fullmatch(entry) else entry)
    except ValueError:
        forms = "Write a host, host:port or unix:PATH."
        raise ValueError(f"{quoted(entry)} is not an address. {forms}") from None
    assert isinstance(address, TcpAddress)
    return address._replace(host=address.host.lower())


def _read_hosts_file(name: str) -> list[Address]:
    if not name:
        raise ValueError("The name of a hosts file must follow @.")
    try:
        # This is not `read_file`, because the file may be a pipe, as in @<(sinfo -hNo %N).
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_HOSTS_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}.") from error
    except RuntimeError as error:  # The user after ~ is unknown.
        raise ValueError(f"Cannot read {name}: {error}") from error
    if len(data) > MAX_HOSTS_FILE_BYTES:
        raise ValueError(f"{name} is over the limit of {MAX_HOSTS_FILE_BYTES >> 20} MiB.")
    if b"\0" in data:
        raise ValueError(f"{name} is UTF-16, or not text. Save it as UTF-8.")
    servers = []
    for number, line in enumerate(decode(data).splitlines(), start=1):
        try:
            if entry := line.partition("#")[0].strip():
                servers.append(_parse(entry))
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from error
    if not servers:
        raise ValueError(f"{name} names no server.")
    return servers
