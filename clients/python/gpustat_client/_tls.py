"""The TLS settings of a client."""

import os
from dataclasses import dataclass, fields

from gpustat_svc._base.pem import File


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The settings that turn on TLS for a client's TCP connections.

        Client("node7:50051", tls=Tls(ca="ca.pem", cert="client.pem", key="client.key"))

    The files are in PEM format. They may be replaced at any time: each new connection uses their
    latest valid contents.
    """

    ca: File | None = None
    """The path of the CA certificates to trust. The default is gRPC's bundle of public CAs."""
    cert: File | None = None
    """The path of the client's certificate, for mutual TLS. It requires `key`."""
    key: File | None = None
    """The path of the private key for `cert`. The key must not be encrypted."""
    server_name: str | None = None
    """The name to expect in the server's certificate. The default is the address's host."""

    @classmethod
    def from_environment(cls) -> "Tls | None":
        """Return the settings in GPUSTAT_TLS_CA, _CERT, _KEY and _SERVER_NAME, if any is set."""
        found = {f.name: os.environ.get(f"GPUSTAT_TLS_{f.name.upper()}") for f in fields(cls)}
        return cls(**found) if any(found.values()) else None
