"""Limits on the structure of a document, and the number types of Go."""

from typing import NewType

# In a decoded dataclass, this type stands for Go's uint32, and a plain int for its int64.
Uint32 = NewType("Uint32", int)

MAX_DEPTH = 64
TOO_DEEP = f"the nesting is over the limit of {MAX_DEPTH} levels"
# No real spec comes near this many values, and a file that has more is still refused quickly.
MAX_YAML_VALUES = 250_000
# The limit for an OCI config is lower, because any caller can send one.
MAX_OCI_VALUES = 50_000
