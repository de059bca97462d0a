"""Helpers for Kubernetes objects in their JSON form."""

import math
import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

Json = Mapping[str, Any]

MAX_QUANTITY = 2**63 - 1

_QUANTITY = re.compile(
    r"\+?((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?)(|[numkMGTPE]|[KMGTPE]i)"
)
_FACTORS = {p.strip(): Decimal(1000) ** power for power, p in enumerate("num kMGTPE", start=-3)}
_FACTORS |= {f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", start=1)}


def parse_quantity(text: str) -> int | None:
    """Return a resource quantity such as `8Gi`, rounded up, or None if it is invalid or negative.

    Even plain counts need this, because the API server returns 8000 as `8k` and keeps `+1` as is.
    """
    match = _QUANTITY.fullmatch(text)
    return math.ceil(Decimal(match[1]).min(MAX_QUANTITY) * _FACTORS[match[2]]) if match else None


def parse_time(text: str | None) -> float | None:
    """Return an RFC 3339 timestamp as Unix time, or None if it is unset."""
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else None


def internal_ip(node: Json) -> str:
    """Return a Node's first InternalIP address, or an empty string if it has none."""
    addresses = (node.get("status") or {}).get("addresses") or ()
    return next((entry["address"] for entry in addresses if entry["type"] == "InternalIP"), "")
