"""Opens the server's addresses, and refuses those that are taken or unsafe."""

import errno
import fcntl
import os
import socket
import ssl
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc

from gpustat_svc.common.address import Address, TcpAddress, UnixAddress
from gpustat_svc.errors import StartError
from gpustat_svc.server.security import ListenerSecurity
from gpustat_svc.sockets import bind, resolve

SOCKET_UMASK = 0o117  # Owner and group only.
LOCK_TIMEOUT_SECONDS = 1.0


class HttpListener(NamedTuple):
    address: Address
    sockets: Sequence[socket.socket]
    tls: ssl.SSLContext | None = None


@contextmanager
def listening(
    server: grpc.aio.Server,
    addresses: Sequence[Address],
    http: Address | None,
    security: ListenerSecurity,
) -> Iterator[tuple[list[Address], HttpListener | None]]:
    """Bind them all, and yield them with any port 0 replaced. No socket file outlasts this."""
    addresses = list(dict.fromkeys(addresses))
    resolved = {a: resolve(a) for a in (*addresses, http) if isinstance(a, TcpAddress)}
    security.check([endpoint for endpoints in resolved.values() for endpoint in endpoints])
    with ExitStack() as cleanup:
        bound: list[Address] = []
        for address in addresses:
            with _as_start_error(address):
                if isinstance(address, UnixAddress):
                    cleanup.enter_context(_unix_socket(address, partial(_bind_grpc_unix, server)))
                    bound.append(address)
                else:
                    port = _bind_tcp(server, resolved[address], security)
                    bound.append(address._replace(port=port))
        listener = None
        with _as_start_error(http):
            if isinstance(http, UnixAddress):
                listener = HttpListener(
                    http, [cleanup.enter_context(socket.socket(socket.AF_UNIX))]
                )
                cleanup.enter_context(_unix_socket(http, partial(_listen, listener.sockets[0])))
            elif http:
                sockets = bind(resolved[http], cleanup)
                http = http._replace(port=sockets[0].getsockname()[1])
                listener = HttpListener(http, sockets, security.ssl_context())
        yield bound, listener


@contextmanager
def _as_start_error(address: Address | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"Cannot listen on {address}: {error.strerror}.") from error
    except RuntimeError as error:  # All that gRPC says is that it failed.
        raise StartError(
            f"Cannot listen on {address}: gRPC refused it. With TLS, the key must be RSA "
            "or ECDSA. GRPC_VERBOSITY=ERROR shows the cause."
        ) from error


def _bind_tcp(
    server: grpc.aio.Server, endpoints: list[TcpAddress], security: ListenerSecurity
) -> int:
    # A trial first: gRPC gives no reason for a failure, and is content with one of IPv4 and IPv6.
    with ExitStack() as trial:
        hosts = [probe.getsockname()[0] for probe in bind(endpoints, trial)]
    port = endpoints[0].port
    for host in hosts:
        target = str(TcpAddress(host, port))
        if credentials := security.grpc_credentials():
            port = server.add_secure_port(target, credentials)
        else:
            port = server.add_insecure_port(target)
    return port


def _bind_grpc_unix(server: grpc.aio.Server, address: UnixAddress) -> None:
    with socket.socket(socket.AF_UNIX) as probe:  # For the reason, should it fail.
        probe.bind(address.path)
    Path(address.path).unlink()
    server.add_insecure_port(address.uri)


def _listen(listener: socket.socket, address: UnixAddress) -> None:
    listener.bind(address.path)
    listener.listen()


@contextmanager
def _unix_socket(address: UnixAddress, take: Callable[[UnixAddress], None]) -> Iterator[None]:
    path = Path(address.path)
    with _locked(path.parent):
        _remove_stale_socket(path)
        umask = os.umask(SOCKET_UMASK)
        try:
            take(address)
        finally:
            os.umask(umask)
        ours = path.stat()
    try:
        yield
    finally:
        with suppress(OSError):  # gRPC removes it too, but only if the server was started.
            now = path.stat()
            if (now.st_ino, now.st_ctime_ns) == (ours.st_ino, ours.st_ctime_ns):
                path.unlink()


def _remove_stale_socket(path: Path) -> None:
    """Remove a dead server's socket. gRPC would remove a live one's just as readily."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError(errno.EEXIST, "The path exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        status = probe.connect_ex(str(path))
    if status != errno.ECONNREFUSED:
        status = errno.EADDRINUSE if status in (0, errno.EAGAIN) else status
        raise OSError(status, os.strerror(status))
    path.unlink()


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Keep two servers that start together from both finding the path free.

    Best effort: the directory may be unreadable, and anyone who can read it can hold its lock.
    """
    with ExitStack() as cleanup:
        with suppress(OSError):
            fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, fd)
            deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
