"""Addresses as people write them, `host:port` or `unix:PATH`, for clients and the server alike."""

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import quote

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_SOCKET_PATH_BYTES = 107  # Linux's sun_path, less its NUL.

_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


class TcpAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class UnixAddress(NamedTuple):
    path: str

    def __str__(self) -> str:
        return f"unix:{self.path}"

    @property
    def uri(self) -> str:
        """As gRPC wants it: there, `%`, `?` and `#` are not themselves."""
        return f"unix:{quote(os.fsencode(self.path))}"


Address = TcpAddress | UnixAddress


def parse_address(text: str) -> Address:
    """Raises ValueError, saying what an address looks like."""
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if not path or "\0" in path:
            raise ValueError(f"{text!r} names no path. Write it like unix:/run/gpustat.sock.")
        if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
            raise ValueError(
                f"{text!r} is too long: a socket's path holds {MAX_SOCKET_PATH_BYTES} bytes."
            )
        return UnixAddress(os.path.normpath(path) if path.startswith("//") else path)
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or int(match[3]) > 65535:
        raise ValueError(
            f"{text!r} is not an address. Write host:port, such as {DEFAULT_ADDRESS}, or unix:PATH."
        )
    return TcpAddress(match[1] or match[2], int(match[3]))
