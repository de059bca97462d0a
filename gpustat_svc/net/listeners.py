"""Binds the server's gRPC and HTTP addresses, and refuses those that are in use or unsafe."""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import grpc

from gpustat_svc._base.address import Address, TcpAddress, UnixAddress
from gpustat_svc._base.errors import StartError
from gpustat_svc.net.security import ListenerSecurity
from gpustat_svc.net.socket_file import creating_socket_file
from gpustat_svc.net.sockets import as_start_error, bind, resolve


class HttpListener(NamedTuple):
    """The listening sockets for the --http address, one for each IP address of its host."""

    address: Address
    sockets: Sequence[socket.socket]
    tls: ssl.SSLContext | None = None


class ListenAddresses(NamedTuple):
    """The values of --listen, --listen-read-only and --http."""

    grpc: Sequence[Address] = ()
    read_only: Sequence[Address] = ()
    http: Address | None = None


class Listeners(ExitStack):
    """Binds addresses, and removes their socket files at the end of its `with` block.

    Port 0 is replaced by the port that was assigned. The constructor raises StartError if an
    address must not be bound, and the methods if one cannot be.
    """

    def __init__(self, addresses: ListenAddresses, security: ListenerSecurity) -> None:
        super().__init__()
        self._security = security
        given = (*addresses.grpc, *addresses.read_only, addresses.http)
        self._resolved = {a: resolve(a) for a in given if isinstance(a, TcpAddress)}
        security.check([endpoint for found in self._resolved.values() for endpoint in found])

    def bind_grpc(self, server: grpc.aio.Server, addresses: Sequence[Address]) -> list[Address]:
        bound: list[Address] = []
        for address in dict.fromkeys(addresses):
            with _as_start_error(address):
                if isinstance(address, UnixAddress):
                    _bind_grpc_unix(server, address, self)
                    bound.append(address)
                else:
                    port = _bind_grpc_tcp(server, self._resolved[address], self._security)
                    bound.append(address._replace(port=port))
        return bound

    def bind_http(self, address: Address) -> HttpListener:
        with _as_start_error(address):
            if isinstance(address, UnixAddress):
                return _bind_http_unix(address, self)
            sockets = bind(self._resolved[address], self)
            tls = None if self._security.http_plain else self._security.ssl_context()
            return HttpListener(address._replace(port=sockets[0].getsockname()[1]), sockets, tls)


@contextmanager
def _as_start_error(address: Address) -> Iterator[None]:
    """Do what `as_start_error` does, also for gRPC's own failure to bind."""
    try:
        with as_start_error(address):
            yield
    except RuntimeError as error:
        # gRPC's exception gives no cause: https://github.com/grpc/grpc/pull/23632
        raise StartError(
            f"Cannot listen on {address}: gRPC refused it. With TLS, the key must be RSA "
            "or ECDSA. GRPC_VERBOSITY=ERROR shows the cause."
        ) from error


def _bind_grpc_tcp(
    server: grpc.aio.Server, endpoints: list[TcpAddress], security: ListenerSecurity
) -> int:
    """Bind every IP address of one host to the same port, and return the port."""
    # Plain sockets are bound first to learn the cause of any failure. gRPC would also report
    # success after binding only one of IPv4 and IPv6: https://github.com/grpc/grpc/issues/23315
    with ExitStack() as probes:
        hosts = [probe.getsockname()[0] for probe in bind(endpoints, probes)]
    port = endpoints[0].port
    for host in hosts:
        target = str(TcpAddress(host, port))
        if credentials := security.grpc_credentials():
            port = server.add_secure_port(target, credentials)
        else:
            port = server.add_insecure_port(target)
    return port


def _bind_grpc_unix(server: grpc.aio.Server, address: UnixAddress, cleanup: ExitStack) -> None:
    with creating_socket_file(path := Path(address.path), cleanup):
        # A plain socket is bound first to learn the cause of any failure.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(address.path)
        path.unlink()
        server.add_insecure_port(address.uri)


def _bind_http_unix(address: UnixAddress, cleanup: ExitStack) -> HttpListener:
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    with creating_socket_file(Path(address.path), cleanup):
        listener.bind(address.path)
        listener.listen()
    return HttpListener(address, [listener])
