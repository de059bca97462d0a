"""PEM files that may be replaced at any time, for clients and the server alike."""

import logging
import ssl
import threading
from os import PathLike
from pathlib import Path
from typing import NamedTuple, NoReturn

from gpustat_svc.common.files import check_size, decode, read_file
from gpustat_svc.errors import InputError

File = str | PathLike[str]

# Programs that use the client configure its logging under this name.
log = logging.getLogger("gpustat_client.tls")


class Pems(NamedTuple):
    ca: bytes | None
    cert: bytes | None
    key: bytes | None


class PemFiles:
    """Holds the last contents that made sense together. Raises ValueError if the first do not.

    They are checked here because gRPC takes any bytes, then fails each handshake without a word.
    """

    def __init__(self, ca: File | None, cert: File | None, key: File | None) -> None:
        if bool(cert) != bool(key):
            raise ValueError("A TLS certificate and its key go together: give both or neither.")
        self._files = (ca, cert, key)
        self._lock = threading.Lock()
        self._last_error = ""
        self.current = self._checked(self._read())

    def refresh(self) -> bool:
        """Read the files again, and tell whether `current` has changed."""
        with self._lock:
            before, message = self.current, ""
            try:
                if (pems := self._read()) != before:
                    self.current = self._checked(pems)
                    log.info("Loaded new TLS files.")
            except ValueError as error:  # Perhaps only half of a pair has been replaced so far.
                message = str(error)
                if message != self._last_error:
                    log.warning("%s The TLS files loaded before stay in use.", message)
            self._last_error = message
            return self.current is not before

    def _read(self) -> Pems:
        return Pems(*(_read_pem(Path(file)) if file else None for file in self._files))

    def _checked(self, pems: Pems) -> Pems:
        ca, cert, key = self._files
        for file, pem in ((ca, pems.ca), (cert, pems.cert)):
            if pem is not None:
                _check_certificates(file, pem)
        if cert and key:
            _check_pair(cert, key)
            if self._read() != pems:  # `ssl` takes keys only by path.
                raise ValueError(f"{cert} or its key changed while it was read.")
        return pems


def _read_pem(path: Path) -> bytes:
    """Return a PEM file as ASCII, which is all that `ssl` accepts. Only comments can change."""
    try:
        check_size(data := read_file(path))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except InputError as error:
        raise ValueError(f"Cannot read {path}: {error}.") from error
    if b"\0" in data:  # gRPC would stop reading there.
        raise ValueError(f"{path} is not PEM text. Convert DER or UTF-16 to PEM in ASCII.")
    return decode(data).encode("ascii", errors="replace")


def _check_certificates(file: File | None, pem: bytes) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=decode(pem) or "\n")
    except ssl.SSLError as error:
        raise ValueError(f"{file} holds no PEM certificate, or a damaged one.") from error


def _check_pair(cert: File, key: File) -> None:
    def refuse_password() -> NoReturn:
        raise ValueError(f"{key} is encrypted. Give a key without a passphrase.")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None) or ""
        if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":
            raise ValueError(f"{key} is not the key of the certificate in {cert}.") from error
        if reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise ValueError(f"{cert} is too weak to use ({reason}).") from error
        raise ValueError(f"{key} holds no PEM private key, or a damaged one.") from error
