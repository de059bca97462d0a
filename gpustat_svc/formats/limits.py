"""How much of a file is read, and the error for one that cannot be used."""

import codecs
from typing import NewType

from gpustat_svc.errors import InputError

Uint32 = NewType("Uint32", int)  # A plain int is Go's int64.

MAX_FILE_BYTES = 8 << 20
MAX_DEPTH = 64
# Far more than any real spec has, and few enough to keep a refusal quick.
MAX_VALUES = 250_000
# For an OCI config, which any caller can send.
MAX_CONFIG_VALUES = 50_000
TOO_DEEP = f"nesting passes the limit of {MAX_DEPTH} levels"


def decoded(data: bytes) -> str:
    """Less any byte order mark. Raises InputError."""
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the file passes the limit of {MAX_FILE_BYTES >> 20} MiB")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: the text is not {'UTF-16' if utf16 else 'UTF-8'}") from None
