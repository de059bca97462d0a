"""Decodes the YAML and JSON files that users write, which Go programs also accept in UTF-16.

This is apart from `files`, because the client library is installed without webencodings.
"""

import webencodings

from gpustat_svc._base.errors import InputError
from gpustat_svc._base.files import check_size


def decode_document(data: bytes) -> str:
    """Return a file's text: UTF-8, or what its byte order mark names. Raises InputError."""
    check_size(data)
    try:
        return webencodings.decode(data, webencodings.UTF8, "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: the text is not {error.encoding.upper()}") from None
