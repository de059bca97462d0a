"""How much of a file is read, and the error for one that cannot be used."""

MAX_FILE_BYTES = 8 << 20
MAX_DEPTH = 64
# Far more than any real spec has, and few enough to keep a refusal quick.
MAX_VALUES = 250_000
# For an OCI config, which any caller can send.
MAX_CONFIG_VALUES = 50_000
TOO_DEEP = f"nesting passes the limit of {MAX_DEPTH} levels"


class InputError(Exception):
    """Its text is a clause, with the place first: "line 3: the key 'kind' is given twice"."""
