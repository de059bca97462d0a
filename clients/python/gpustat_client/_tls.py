"""The TLS settings of a client."""

from dataclasses import dataclass

from gpustat_svc.common.pem import File


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Turns TLS on. The files are PEM, and are read again when they change."""

    ca: File | None = None
    """The authorities to trust. Without it, gRPC's public ones."""
    cert: File | None = None
    """With `key`, for mutual TLS."""
    key: File | None = None
    server_name: str | None = None
    """The name in the server's certificate, where that is not the host that is dialled."""
