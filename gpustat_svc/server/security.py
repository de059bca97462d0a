"""Who may connect over TCP, and the certificates for it. Unix sockets rely on file permissions."""

import functools
import logging
import os
import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import grpc

from gpustat_svc.common.address import TcpAddress
from gpustat_svc.common.files import decode
from gpustat_svc.common.pem import PemFiles, Pems
from gpustat_svc.errors import StartError

log = logging.getLogger(__name__)


class ListenerSecurity:
    def __init__(
        self,
        cert: Path | None = None,
        key: Path | None = None,
        client_ca: Path | None = None,
        insecure: bool = False,
    ) -> None:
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
        """Raise StartError unless it is safe, or asked for, to listen on these IP addresses."""
        if self._files and not endpoints:
            raise StartError("TLS applies to TCP addresses, and only Unix sockets are named.")
        exposed = next((endpoint for endpoint in endpoints if not endpoint.is_loopback), None)
        if not exposed or self._mutual:
            return
        if not self._insecure:
            raise StartError(
                f"{exposed} is not a loopback address. Use mutual TLS (--tls-cert, --tls-key and "
                "--tls-client-ca), or --insecure to answer anyone who can connect."
            )
        log.warning("Anyone who can connect to %s can list this node's GPU processes.", exposed)

    def credentials(self) -> grpc.ServerCredentials | None:
        """For one listener. Each new connection gets the files as they are then."""
        if not (files := self._files):
            return None
        in_use = files.current

        def fetch() -> Any:
            """None keeps the certificate in use."""
            nonlocal in_use
            files.refresh()
            if files.current is in_use:
                return None
            in_use = files.current
            return _configuration(in_use)

        return grpc.dynamic_ssl_server_credentials(_configuration(in_use), fetch, self._mutual)

    def ssl_context(self) -> ssl.SSLContext | None:
        """The same, for HTTP."""
        if not (files := self._files):
            return None

        def on_hello(connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _: Any) -> None:
            files.refresh()
            connection.context = _context(files.current)

        first = _context.__wrapped__(files.current)
        first.sni_callback = on_hello  # Called whether or not the client sends a name.
        return first


@functools.lru_cache(maxsize=1)
def _context(pems: Pems) -> ssl.SSLContext:
    assert pems.key
    assert pems.cert
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # A resumed session would skip the check of a client whose authority has since been removed.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    # `ssl` takes a key only by path, and the files may no longer be what was checked.
    with _file_in_memory() as file:
        file.write(pems.cert + b"\n" + pems.key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    if pems.ca:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=decode(pems.ca))
    return context


def _file_in_memory() -> IO[bytes]:
    """It has no name, so the key is gone with it."""
    if hasattr(os, "memfd_create"):  # conda's Pythons are built without it.
        return os.fdopen(os.memfd_create("tls"), "wb", buffering=0)
    try:
        return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")
    except OSError as error:
        problem = f"With this Python, TLS for --http needs a writable /dev/shm: {error.strerror}."
        raise StartError(problem) from error


def _configuration(pems: Pems) -> grpc.ServerCertificateConfiguration:
    assert pems.key
    assert pems.cert
    return grpc.ssl_server_certificate_configuration([(pems.key, pems.cert)], pems.ca)
