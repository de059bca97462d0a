"""TLS for the TCP listeners, and the rule for which addresses are safe to listen on.

Unix sockets never use TLS. File permissions protect them.
"""

import functools
import logging
import os
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import grpc

from gpustat_svc._base.address import TcpAddress
from gpustat_svc._base.errors import StartError
from gpustat_svc._base.files import decode
from gpustat_svc._base.pem import PemFiles, Pems

log = logging.getLogger(__name__)


class ListenerSecurity:
    """The server's TLS options. Raises StartError if they conflict or a file is invalid."""

    def __init__(
        self,
        cert: Path | None = None,
        key: Path | None = None,
        client_ca: Path | None = None,
        insecure: bool = False,
        http_plain: bool = False,
    ) -> None:
        self.http_plain = http_plain
        if bool(cert) != bool(key):
            raise StartError("--tls-cert and --tls-key go together: give both or neither.")
        if client_ca and not cert:
            raise StartError("--tls-client-ca needs --tls-cert and --tls-key too.")
        self._mutual = client_ca is not None
        self._insecure = insecure
        try:
            self._files = PemFiles(client_ca, cert, key) if cert else None
        except ValueError as error:
            raise StartError(str(error)) from error

    def __str__(self) -> str:
        return "mutual TLS" if self._mutual else "TLS" if self._files else "no TLS"

    def check(self, endpoints: Sequence[TcpAddress]) -> None:
        """Raise StartError unless the options allow listening on these IP addresses.

        An address other than loopback needs mutual TLS or --insecure.
        """
        if self._files and not endpoints:
            raise StartError("TLS applies to TCP addresses, but only Unix sockets are given.")
        exposed = next((endpoint for endpoint in endpoints if not endpoint.is_loopback), None)
        if not exposed or self._mutual:
            return
        if not self._insecure:
            raise StartError(
                f"{exposed} is not a loopback address. Use mutual TLS (--tls-cert, --tls-key and "
                "--tls-client-ca), or --insecure to serve anyone who can connect."
            )
        log.warning("Anyone who can connect to %s can list this node's GPU processes.", exposed)

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        """Return the credentials for one gRPC listener, or None if TLS is off.

        The TLS files are reloaded for each new connection.
        """
        if not (files := self._files):
            return None
        in_use = files.current

        def fetch() -> Any:
            """Return the new certificate configuration, or None for gRPC to keep the old one."""
            nonlocal in_use
            previous, in_use = in_use, files.reload()
            return None if in_use is previous else _grpc_config(in_use)

        return grpc.dynamic_ssl_server_credentials(_grpc_config(in_use), fetch, self._mutual)

    def ssl_context(self) -> ssl.SSLContext | None:
        """Return the context for the HTTP listener, or None if TLS is off.

        The TLS files are reloaded for each new connection.
        """
        if not (files := self._files):
            return None

        def on_hello(connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _: Any) -> None:
            connection.context = _cached_ssl_context(files.reload())

        # The SNI callback runs in every handshake, even if the client sends no server name.
        context = _new_ssl_context(files.current)
        context.sni_callback = on_hello
        return context


def _new_ssl_context(pems: Pems) -> ssl.SSLContext:
    assert pems.key
    assert pems.cert
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Session tickets are off, because a resumed session would admit a client whose CA was removed.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    # The files on disk may have changed since they were validated, so a copy is loaded. `ssl` can
    # load a key only from a path: https://github.com/python/cpython/issues/60691
    with _file_in_memory() as file:
        file.write(pems.cert + b"\n" + pems.key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    if pems.ca:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=decode(pems.ca))
    return context


_cached_ssl_context = functools.lru_cache(maxsize=1)(_new_ssl_context)


def _file_in_memory() -> IO[bytes]:
    """Return an unnamed file in RAM, so that a key written to it disappears when it is closed."""
    # Pythons built against an old glibc, such as conda's and uv's, lack memfd_create:
    # https://github.com/astral-sh/uv/issues/15081
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("tls"), "wb", buffering=0)
    import tempfile

    try:
        return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")
    except OSError as error:
        problem = f"With this Python, TLS for --http needs a writable /dev/shm: {error.strerror}."
        raise StartError(problem) from error


def _grpc_config(pems: Pems) -> grpc.ServerCertificateConfiguration:
    assert pems.key
    assert pems.cert
    return grpc.ssl_server_certificate_configuration([(pems.key, pems.cert)], pems.ca)
