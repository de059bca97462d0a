"""PEM files that may be replaced at any time, for clients and the server alike."""

import codecs
import logging
import ssl
import threading
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple, NoReturn

MAX_FILE_BYTES = 8 << 20

File = str | PathLike[str]

log = logging.getLogger(__name__)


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


class Pems(NamedTuple):
    ca: bytes | None
    cert: bytes | None
    key: bytes | None


class PemFiles:
    """Holds the last contents that made sense together. Raises ValueError if the first do not.

    They are checked here because gRPC takes any bytes, then fails each handshake without a word.
    """

    def __init__(self, tls: Tls) -> None:
        if bool(tls.cert) != bool(tls.key):
            raise ValueError("A TLS certificate and its key go together: give both or neither.")
        self._tls = tls
        self._lock = threading.Lock()
        self._complaint = ""
        self.current = self._checked(self._read())

    def refresh(self) -> bool:
        """Read the files again, and tell whether `current` has changed."""
        with self._lock:
            before, complaint = self.current, ""
            try:
                if (pems := self._read()) != before:
                    self.current = self._checked(pems)
                    log.info("Loaded new TLS files.")
            except ValueError as error:  # Perhaps only half of a pair has been replaced so far.
                complaint = str(error)
                if complaint != self._complaint:
                    log.warning("%s The TLS files loaded before stay in use.", complaint)
            self._complaint = complaint
            return self.current is not before

    def _read(self) -> Pems:
        files = (self._tls.ca, self._tls.cert, self._tls.key)
        return Pems(*(_read_pem(Path(file)) if file else None for file in files))

    def _checked(self, pems: Pems) -> Pems:
        tls = self._tls
        for file, pem in ((tls.ca, pems.ca), (tls.cert, pems.cert)):
            if pem is not None:
                _check_certificates(file, pem)
        if tls.cert and tls.key:
            _check_pair(tls.cert, tls.key)
            if self._read() != pems:  # `ssl` takes keys only by path.
                raise ValueError(f"{tls.cert} or its key changed while it was read.")
        return pems


def _read_pem(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # Opening a pipe could block for ever.
            raise ValueError(f"Cannot read {path}: it is not a regular file.")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    if b"\0" in data:  # gRPC would stop reading there.
        raise ValueError(f"{path} is not PEM text. Convert DER or UTF-16 to PEM in ASCII.")
    return data.removeprefix(codecs.BOM_UTF8)


def _check_certificates(file: File | None, pem: bytes) -> None:
    text = pem.decode("ascii", errors="replace").replace("\ufffd", "?")  # Comments may be anything.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text or "\n")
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
