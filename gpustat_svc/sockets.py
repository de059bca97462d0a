"""TCP addresses to listen on, for the server and the extender alike."""

import errno
import resource
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from gpustat_svc.common.address import TcpAddress
from gpustat_svc.errors import StartError


def resolve(address: TcpAddress) -> list[TcpAddress]:
    """Bind these, and not the name, so that what is bound is what was checked."""
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartError(f"Cannot listen on {address}: the host name is unknown.") from error
    hosts = dict.fromkeys(str(sockaddr[0]) for *_, sockaddr in found)
    return [address._replace(host=host) for host in hosts]


def bind(endpoints: Sequence[TcpAddress], cleanup: ExitStack) -> list[socket.socket]:
    """A listening socket for each that this host has, all on one port. Raises OSError."""
    sockets: list[socket.socket] = []
    port = endpoints[0].port
    for number, (host, _port) in enumerate(endpoints, start=1):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = cleanup.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except OSError as error:
            # `localhost` is often ::1 too, where IPv6 is off.
            absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
            if absent and (sockets or number < len(endpoints)):
                continue
            raise
        listener.listen()
        port = listener.getsockname()[1]
        sockets.append(listener)
    return sockets


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is soon reached by callers, or by agents."""
    _soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
