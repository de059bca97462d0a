"""The token of a lease: the request that reclaims it, as printable text.

Programs store tokens, so a later version must still read every format. The first is
`gpustat1.REQUEST.CHECKSUM`, with a HoldLeaseRequest in URL-safe base64 and the CRC-32 of that text.
"""

import base64
import re
import zlib
from contextlib import suppress

from google.protobuf.message import DecodeError

from gpustat_svc.v1.gpu_stats_pb2 import OWNER_SOURCE_DEFAULT, HoldLeaseRequest

_VERSION = re.compile(r"gpustat([0-9]+)\.")


def encode(request: HoldLeaseRequest) -> str:
    """Return the token for a request that has `reclaim` set."""
    kept = HoldLeaseRequest()
    kept.CopyFrom(request)
    kept.wait = kept.only_if_held = kept.take_over = False
    kept.reclaim.ClearField("generation")
    kept.demand.ClearField("filter")  # A reclaim names its devices.
    if kept.owner_source == OWNER_SOURCE_DEFAULT:  # Whoever reclaims it is the next default.
        kept.ClearField("owner")
    kept.ClearField("owner_source")
    return _sealed(base64.urlsafe_b64encode(kept.SerializeToString()).decode().rstrip("="))


def decode(token: str) -> HoldLeaseRequest:
    """Return the request in a token. Raises ValueError, which never repeats the secret."""
    if not isinstance(token, str) or not (version := _VERSION.match(token := token.strip())):
        raise ValueError("token is not a lease's token. Pass the text of `HeldLease.token`.")
    if version[1] != "1":
        raise ValueError("token is damaged, or is from a newer client. Upgrade this one if so.")
    body = token.split(".")[1]
    with suppress(ValueError, DecodeError):
        if token == _sealed(body):
            return HoldLeaseRequest.FromString(base64.urlsafe_b64decode(f"{body}=="))
    raise ValueError("token is damaged: it was cut short or changed.")


def _sealed(body: str) -> str:
    return f"gpustat1.{body}.{zlib.crc32(body.encode()):08x}"
