"""Opens the server's addresses, and refuses those that are taken or unsafe."""

import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc

from gpustat_client.address import Address, TcpAddress, UnixAddress
from gpustat_svc.server.security import Security, StartError

SOCKET_UMASK = 0o117  # Owner and group only.
LOCK_PATIENCE = 1.0


@contextmanager
def listening(
    server: grpc.aio.Server, addresses: Sequence[Address], security: Security
) -> Iterator[list[Address]]:
    """Bind them all, and yield them with any port 0 replaced. No socket file outlasts this."""
    addresses = list(dict.fromkeys(addresses))
    resolved = {a: _resolve(a) for a in addresses if isinstance(a, TcpAddress)}
    security.check([endpoint for endpoints in resolved.values() for endpoint in endpoints])
    with ExitStack() as cleanup:
        bound: list[Address] = []
        for address in addresses:
            try:
                if isinstance(address, UnixAddress):
                    cleanup.enter_context(_unix_socket(server, address))
                    bound.append(address)
                else:
                    port = _bind_tcp(server, resolved[address], security)
                    bound.append(address._replace(port=port))
            except OSError as error:
                raise StartError(f"Cannot listen on {address}: {error.strerror}.") from error
            except RuntimeError as error:  # All that gRPC says is that it failed.
                raise StartError(
                    f"Cannot listen on {address}: gRPC refused it. With TLS, the key must be RSA "
                    "or ECDSA. GRPC_VERBOSITY=ERROR shows the cause."
                ) from error
        yield bound


def _resolve(address: TcpAddress) -> list[TcpAddress]:
    """gRPC is given these, so that it binds just what was checked."""
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartError(f"Cannot listen on {address}: the host name is unknown.") from error
    hosts = dict.fromkeys(str(sockaddr[0]) for *_, sockaddr in found)
    return [address._replace(host=host) for host in hosts]


def _bind_tcp(server: grpc.aio.Server, endpoints: list[TcpAddress], security: Security) -> int:
    port, absent = endpoints[0].port, []
    for host, _port in endpoints:
        try:
            # gRPC gives no reason for a failure, and is content with one of IPv4 and IPv6.
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
        except OSError as error:
            # `localhost` is often ::1 too, where IPv6 is off.
            absent.append(host)
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) and len(absent) < len(
                endpoints
            ):
                continue
            raise
        target = str(TcpAddress(host, port))
        if credentials := security.credentials():
            port = server.add_secure_port(target, credentials)
        else:
            port = server.add_insecure_port(target)
    return port


@contextmanager
def _unix_socket(server: grpc.aio.Server, address: UnixAddress) -> Iterator[None]:
    path = Path(address.path)
    with _locked(path.parent):
        _clear_the_way(path)
        umask = os.umask(SOCKET_UMASK)
        try:
            with socket.socket(socket.AF_UNIX) as probe:  # For the reason, should it fail.
                probe.bind(address.path)
            path.unlink()
            server.add_insecure_port(address.uri)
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


def _clear_the_way(path: Path) -> None:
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
            deadline = time.monotonic() + LOCK_PATIENCE
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
