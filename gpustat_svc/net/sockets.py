"""Resolves and binds TCP listen addresses, for the server, the extender and the controller."""

import errno
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from gpustat_svc._base.address import Address, TcpAddress
from gpustat_svc._base.errors import StartError


def resolve(address: TcpAddress) -> list[TcpAddress]:
    """Return the IP addresses of a listen address. Raises StartError if the host is unknown.

    Callers check and then bind these addresses, because the name could resolve differently later.
    """
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartError(f"Cannot listen on {address}: the host name is unknown.") from error
    hosts = dict.fromkeys(str(sockaddr[0]) for *_, sockaddr in found)
    return [address._replace(host=host) for host in hosts]


def bind(endpoints: Sequence[TcpAddress], cleanup: ExitStack) -> list[socket.socket]:
    """Return a listening socket for each endpoint, all on one port, for `cleanup` to close.

    An address that this host lacks is skipped, provided that another can be bound. Raises OSError.
    """
    sockets: list[socket.socket] = []
    port = endpoints[0].port
    for number, (host, _port) in enumerate(endpoints, start=1):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = cleanup.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except OSError as error:
            # `localhost` often resolves to ::1 as well, even on a host that has IPv6 turned off.
            absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
            if absent and (sockets or number < len(endpoints)):
                continue
            raise
        listener.listen(socket.SOMAXCONN)
        port = listener.getsockname()[1]
        sockets.append(listener)
    return sockets


@contextmanager
def as_start_error(address: Address) -> Iterator[None]:
    """Raise a failure to bind as a StartError that names the address."""
    try:
        yield
    except OSError as error:
        raise StartError(f"Cannot listen on {address}: {error.strerror}.") from error


def allow_many_connections() -> None:
    """Raise the soft limit on open files to the hard limit.

    Each connection takes a file descriptor, and the usual soft limit is only 1,024.
    """
    _soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
