"""Loads and validates TLS files in PEM format, for the client and the server."""

import functools
import logging
import ssl
import threading
from os import PathLike
from pathlib import Path
from typing import NamedTuple, NoReturn

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.files import check_size, decode, read_file

File = str | PathLike[str]

# Programs that use the client configure its logging under this name.
log = logging.getLogger("gpustat_client.tls")


class Pems(NamedTuple):
    """The contents of the TLS files. A file that was not given is None."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


class PemFiles:
    """A set of TLS files that may be replaced at any time. `current` is their last valid contents.

    The constructor raises ValueError if the files are invalid. They are validated here because gRPC
    accepts any bytes, and then fails every handshake without giving the cause.
    """

    def __init__(self, ca: File | None, cert: File | None, key: File | None) -> None:
        if bool(cert) != bool(key):
            raise ValueError("A TLS certificate and its key go together: give both or neither.")
        self._files = tuple(Path(file) if file else None for file in (ca, cert, key))
        self._lock = threading.Lock()
        self._last_error = ""
        self.current = _validated(self._files, _read(self._files))

    def reload(self) -> Pems:
        """Read the files again, and return `current`. It is the same object unless they changed."""
        with self._lock:
            try:
                if (pems := _read(self._files)) != self.current:
                    self.current = _validated(self._files, pems)
                    log.info("Loaded new TLS files.")
                self._last_error = ""
            except ValueError as error:
                # A renewal in progress may have replaced the certificate but not yet its key.
                if str(error) != self._last_error:
                    log.warning("%s The previous TLS files stay in use.", str(error))
                self._last_error = str(error)
            return self.current


def _read(files: tuple[Path | None, ...]) -> Pems:
    return Pems(*(_read_pem(file) if file else None for file in files))


@functools.lru_cache(maxsize=1)  # The clients of many nodes all have the same files.
def _validated(files: tuple[Path | None, ...], pems: Pems) -> Pems:
    """Return `pems` if they are usable together, and raise ValueError otherwise."""
    ca, cert, key = files
    for file, pem in ((ca, pems.ca), (cert, pems.cert)):
        if pem is not None:
            _check_certificates(file, pem)
    if cert and key:
        _check_pair(cert, key)
        # The pair was checked on disk, so it may differ from `pems`. `ssl` can load a key only
        # from a path: https://github.com/python/cpython/issues/60691
        if _read(files) != pems:
            raise ValueError(f"{cert} or its key changed while it was read.")
    return pems


def _read_pem(path: Path) -> bytes:
    """Return the contents of a PEM file as ASCII, which is all that `ssl` accepts.

    Other characters are replaced. In a valid file they can occur only in comments.
    """
    try:
        check_size(data := read_file(path))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except InputError as error:
        raise ValueError(f"Cannot read {path}: {error}.") from error
    if b"\0" in data:  # gRPC would ignore everything after a NUL byte.
        raise ValueError(f"{path} is not PEM text. Convert DER or UTF-16 to PEM in ASCII.")
    return decode(data).encode("ascii", errors="replace")


def _check_certificates(file: File | None, pem: bytes) -> None:
    """Raise ValueError unless a file's contents are one or more certificates."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=decode(pem) or "\n")
    except ssl.SSLError as error:
        raise ValueError(f"{file} holds no PEM certificate, or a damaged one.") from error


def _check_pair(cert: File, key: File) -> None:
    """Raise ValueError unless `key` is a usable private key that matches `cert`."""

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
