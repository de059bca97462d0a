"""Parses the addresses that the client and the server accept: `host:port` and `unix:PATH`."""

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import quote

from gpustat_svc._base.text import quoted

DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
MAX_SOCKET_PATH_BYTES = 107  # The size of Linux's sun_path, without the terminating NUL.

_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


class TcpAddress(NamedTuple):
    """A host name or IP address, and a port. An IPv6 host is stored without brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is a loopback IP address or "localhost". No name is resolved."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class UnixAddress(NamedTuple):
    """The path of a Unix socket."""

    path: str

    def __str__(self) -> str:
        return f"unix:{self.path}"

    @property
    def uri(self) -> str:
        """The address as a gRPC target, which is a URI and so needs `%`, `?` and `#` escaped.

        See https://github.com/grpc/grpc/blob/master/doc/naming.md
        """
        return f"unix:{quote(os.fsencode(self.path))}"


Address = TcpAddress | UnixAddress


def parse_address(text: str) -> Address:
    """Return the address that a user wrote. Raises ValueError, with the expected format."""
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if not path or "\0" in path:
            raise ValueError(f"{text!r} has no path. Write it like unix:/run/gpustat.sock.")
        if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
            raise ValueError(f"{text!r} is too long: the limit is {MAX_SOCKET_PATH_BYTES} bytes.")
        return UnixAddress(os.path.normpath(path) if path.startswith("//") else path)
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or int(match[3]) > 65535:
        raise ValueError(
            f"{quoted(text)} is not an address. "
            f"Write host:port, such as {DEFAULT_ADDRESS}, or unix:PATH."
        )
    return TcpAddress(match[1] or match[2], int(match[3]))
