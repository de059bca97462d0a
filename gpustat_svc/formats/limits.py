"""Limits on the structure of a document, and the number types of Go."""

from typing import NewType

Uint32 = NewType("Uint32", int)  # A plain int is Go's int64.

MAX_DEPTH = 64
# Far more than any real spec has, and few enough to keep a refusal quick.
MAX_VALUES = 250_000
# For an OCI config, which any caller can send.
MAX_CONFIG_VALUES = 50_000
TOO_DEEP = f"nesting passes the limit of {MAX_DEPTH} levels"
